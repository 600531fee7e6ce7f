//! plimsoll sizes Kubernetes pods, adds the nodes they need and removes the rest.
//!
//! This library exists for the `plimsoll` binary. It is an internal detail, not a supported API.
//! The modules below are listed in layer order: each may import only from earlier layers
//! (`docs/architecture.md`), which `tests/layers.rs` enforces.

// Values
mod api;
mod config;
mod model;
mod state;

// Cache
mod cluster;

// Decisions
mod capacity;
mod fit;
mod gate;
mod generate;
mod plan;
mod recommend;
mod sizing;

// Edges
mod credentials;
mod feed;
mod providers;
mod usage;

// Actors
mod actors;

// Shell
mod cli;
mod daemon;
mod report;

pub use cli::main;

/// What the benchmarks, the simulation, the fuzzer and the differential tests call directly.
#[doc(hidden)]
pub mod internals {
    pub use crate::{
        actors::webhook::patch,
        api::{Checkpoint, LimitPolicy, ListReader, Vpa, from_json, validation, yaml},
        cluster::{Cluster, Kind, Originals, Record},
        config::{DEFAULTS as DEFAULT_SETTINGS, Settings, import},
        daemon::{ListenAddress, WebhookUrl},
        feed::traces,
        fit::{Host, IncomingPod, Layout, Search},
        model::{
            CgroupReading, ContainerUsage, Declared, GroupPrices, Instance, Key, Mark, NodeGroup, NodeGroups,
            Owner, OwnerKind, Pod, PodSpec, PodUsage, Qos, Quantity, ResizeError, Resource, ResourceList,
            Selector, Series, Values, joined,
        },
        plan::{
            Facts, GroupListing, Inputs, NodeEffects, Outcome, Plan, Planner, PodEffect, PodScope, StrayPod,
            Task, Update,
            resize::{PodVerdict, Severity},
            scale_down::NodeReview,
            scale_up::{Answer, plan as plan_scale_up},
        },
        providers::{Provider, ResizeRequest, aws::Aws, cluster_api::groups},
        recommend::{Histories, Unsaved, nodes_to_read, replay},
        report::{Explanation, Forecast, Plan as PlanReport, Subject, Terminal, Usage},
        sizing::{Change, Ledgers, SizedPod, Sizer, changes, originals},
        state::{State, Step},
        usage::{
            kubelet::Page as KubeletPage,
            prometheus::{WorkloadPodNames, WorkloadQueries},
        },
    };
}
