mod bounds;
mod limits;
mod policy;
mod room;

use super::*;
use crate::{
    cluster::{
        Kind,
        fixture::{Draft, RATIO, World, node, object, pod, vpa},
    },
    model::{Quantity, joined},
};

/// One replica of `web`, with a VPA.
fn web(template: Draft, autoscaler: Draft) -> World {
    let mut world = World::default();
    world.deployment_of("web", 1, &template).add(autoscaler);
    world
}

fn containers(yaml: &str) -> Draft {
    pod("").with_yaml("spec.containers", yaml)
}

fn limit_range(limits: &str) -> Draft {
    object("v1", "LimitRange", "bounds").with_yaml("spec.limits", limits)
}

fn sized(world: &World) -> SizedPod {
    Sizer::new(&world.cluster, &world.settings).size(&world.pod("web-0")).unwrap()
}

/// Each container's `request/limit`.
fn sizes(world: &World, resource: Resource) -> Vec<String> {
    let show = |value: Option<Quantity>| value.map_or("-".into(), Quantity::exact);
    let spec = sized(world).spec;
    spec.containers
        .iter()
        .map(|container| joined(Field::ALL.map(|field| show(container.resources[field].get(resource))), "/"))
        .collect()
}

fn cpu(world: &World) -> Vec<String> {
    sizes(world, Resource::Cpu)
}

fn memory(world: &World) -> Vec<String> {
    sizes(world, Resource::Memory)
}

fn caps(world: &World) -> String {
    joined(sized(world).caps, "; ")
}
