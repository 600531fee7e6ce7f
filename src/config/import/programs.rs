//! Chooses one program for each of upstream's components, so that the flags of two installs are never mixed.

use std::mem::discriminant;

use super::input::ImportError;
use crate::model::{Component, Flag};

/// A container that runs one of the programs that plimsoll replaces.
pub struct Program {
    pub component: Component,
    /// Its object, such as `Deployment kube-system/vpa-updater`.
    pub source: String,
    pub is_running: bool,
    /// A pod is read only if its controller is not there.
    pub has_controller: bool,
    pub flags: Vec<Flag>,
}

/// What the inputs hold.
#[derive(Default)]
pub struct Found {
    pub programs: Vec<Program>,
    /// The flags that were given as text, and so belong to no known program.
    pub flags: Vec<Flag>,
    /// How many objects and lists were looked at.
    pub objects: usize,
    /// The objects that are named like an autoscaler, but have no container that was recognised.
    pub unrecognised: Vec<String>,
}

#[derive(Default)]
pub struct Chosen {
    pub flags: Vec<Flag>,
    /// The switches that keep off what was off, each with the reason.
    pub switches: Vec<(&'static str, String)>,
    /// What was read, and what was not.
    pub notes: Vec<String>,
}

impl Found {
    pub fn add(&mut self, more: Self) {
        self.programs.extend(more.programs);
        self.flags.extend(more.flags);
        self.objects += more.objects;
        self.unrecognised.extend(more.unrecognised);
    }

    pub(super) fn choose(&self) -> Result<Chosen, ImportError> {
        let mut chosen = Chosen::default();
        let all = [
            Component::Recommender("".into()),
            Component::AdmissionController,
            Component::Updater,
            Component::ClusterAutoscaler,
        ];
        let [recommender, admission, updater, autoscaler] =
            all.each_ref().map(|it| self.only(it, &mut chosen.notes));
        let programs @ [recommender, admission, updater, autoscaler] =
            [recommender?, admission?, updater?, autoscaler?];
        let names_a_cluster = |program: &Program| program.flags.iter().any(|flag| flag.name == "kubeconfig");
        let vpa = recommender.or(updater).or(admission);
        if let Some((vpa, autoscaler)) =
            vpa.zip(autoscaler).filter(|(vpa, it)| names_a_cluster(it) && !names_a_cluster(vpa))
        {
            return Err(ImportError::OtherCluster(autoscaler.source.clone(), vpa.source.clone()));
        }
        for (component, program) in all.iter().zip(programs).filter(|_| !self.programs.is_empty()) {
            chosen.notes.push(program.map_or(format!("found no {component}"), |it| {
                format!("read the {component} in {}", it.source)
            }));
        }
        let passed_over =
            "is passed over, as it runs no known autoscaler; if it is one, give its flags instead";
        chosen.notes.extend(self.unrecognised.iter().map(|source| format!("{source} {passed_over}")));

        // The narrowest scope is the one in which pods were changed.
        let scope = |program: &&Program| program.flags.iter().any(|flag| flag.name == SCOPE);
        let scoping = [updater, admission, recommender].into_iter().flatten().find(scope);
        for program in programs.into_iter().flatten() {
            let counts =
                |flag: &&Flag| flag.name != SCOPE || scoping.is_some_and(|it| std::ptr::eq(it, program));
            chosen.flags.extend(program.flags.iter().filter(counts).cloned());
        }
        if let Some(stopped) = autoscaler.filter(|it| !it.is_running) {
            chosen.flags.retain(|flag| flag.name != "scale-down-enabled");
            chosen.flags.push(Flag { name: "scale-down-enabled".into(), value: Some("false".into()) });
            chosen.notes.push(format!("scale-down stays off, because {} does not run", stopped.source));
        }
        chosen.flags.extend(self.flags.iter().cloned());

        // One object that is in no list says nothing about the components that are missing.
        let is_whole = vpa.is_some() && self.objects > 1;
        let why_off = |program: Option<&Program>, is_missed: bool, name: &str| match program {
            Some(program) => (!program.is_running).then(|| format!("{} does not run", program.source)),
            None => is_missed.then(|| format!("no {name} was found")),
        };
        let paused = why_off(updater, is_whole, "updater").map(|cause| {
            ("updater.paused", format!("{cause}, so running pods are left alone, and no node is drained"))
        });
        let restore = why_off(admission, is_whole && updater.is_none(), "admission controller")
            .map(|cause| ("sizing.restore", format!("{cause}, so new pods keep their written size")));
        chosen.switches.extend(paused.into_iter().chain(restore));
        Ok(chosen)
    }

    /// A program that runs is preferred to one that does not, and a controller to its pods.
    fn only(&self, component: &Component, notes: &mut Vec<String>) -> Result<Option<&Program>, ImportError> {
        let all = self.programs.iter().filter(|it| discriminant(&it.component) == discriminant(component));
        let rank = |program: &Program| (program.has_controller, !program.is_running);
        let Some(best) = all.clone().min_by_key(|it| rank(it)) else { return Ok(None) };
        for other in all.filter(|other| other.flags != best.flags) {
            if rank(other) == rank(best) {
                return Err(ImportError::Several(
                    component.clone(),
                    best.source.clone(),
                    other.source.clone(),
                ));
            }
            notes.extend(
                (!other.has_controller)
                    .then(|| format!("{} is passed over, as it does not run", other.source)),
            );
        }
        Ok(Some(best))
    }
}

const SCOPE: &str = "vpa-object-namespace";
