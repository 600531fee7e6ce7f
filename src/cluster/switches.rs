//! `paused` and `restore`, which can each be set for the cluster, a namespace, a workload or a VPA.

use std::fmt;

use super::Cluster;
use crate::{
    api::Vpa,
    config::Settings,
    model::{Annotations, Key, Name, Pod},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Switch {
    Paused,
    Restore,
}

/// Where a switch is turned on.
#[derive(Clone, Debug, PartialEq)]
pub struct SwitchedOn {
    switch: Switch,
    /// The object that has the annotation, or `None` for the setting.
    object: Option<Name>,
}

impl Switch {
    fn annotation(self) -> &'static str {
        match self {
            Self::Paused => Vpa::PAUSED,
            Self::Restore => Vpa::RESTORE,
        }
    }

    fn setting(self) -> &'static str {
        match self {
            Self::Paused => "updater.paused",
            Self::Restore => "sizing.restore",
        }
    }
}

impl Cluster {
    /// Finds the widest place at which the switch is on for this pod. No narrower place can turn the switch off.
    pub fn switched_on(
        &self,
        switch: Switch,
        settings: &Settings,
        vpa: Option<&Vpa>,
        pod: &Pod,
    ) -> Option<SwitchedOn> {
        let is_on = |annotations: &Annotations| annotations.is_set(switch.annotation());
        let is_on_everywhere =
            if switch == Switch::Paused { settings.updater.paused } else { settings.sizing.restore };
        if is_on_everywhere {
            return Some(SwitchedOn { switch, object: None });
        }
        let namespace = self.plain.namespaces.get(&Key::global(&pod.key.namespace));
        // A Deployment's ReplicaSet is not checked, because it keeps its copy of an annotation that has been removed
        // from the Deployment.
        let workload = self.replicating_controller(pod).and_then(|owner| self.workload(owner));
        let object = (namespace
            .filter(|it| is_on(&it.annotations))
            .map(|it| format!("the namespace {}", it.key.name)))
        .or_else(|| workload.filter(|it| is_on(&it.annotations)).map(|it| it.id.to_string()))
        .or_else(|| vpa.filter(|it| is_on(&it.annotations)).map(|it| format!("the VPA {}", it.key.name)))?;
        Some(SwitchedOn { switch, object: Some(object.into()) })
    }

    /// Whether the settings, a namespace or a workload ask for a restore. VPAs are not looked at.
    pub fn restores_any_workload(&self, settings: &Settings) -> bool {
        let namespaces = self.plain.namespaces.values().map(|namespace| &namespace.annotations);
        let workloads = self.workloads.values().map(|workload| &workload.annotations);
        settings.sizing.restore
            || namespaces.chain(workloads).any(|annotations| annotations.is_set(Vpa::RESTORE))
    }
}

impl SwitchedOn {
    pub fn is_for_whole_cluster(&self) -> bool {
        self.object.is_none()
    }

    /// How to turn the switch off, as the start of a sentence.
    pub fn remedy(&self) -> String {
        match self.object {
            Some(_) => format!("Remove {}", self.switch.annotation()),
            None => format!("Set {} to false", self.switch.setting()),
        }
    }
}

impl fmt::Display for SwitchedOn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.object {
            Some(object) => write!(f, "{object} has the annotation {}", self.switch.annotation()),
            None => write!(f, "the setting {} is true", self.switch.setting()),
        }
    }
}
