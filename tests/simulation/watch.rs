//! Feeds the model into the daemon's cache, as the JSON that the API server would send.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use plimsoll::internals::{Cluster, Declared, GroupPrices, Instance, Key, Kind, NodeGroup, NodeGroups};

use crate::{
    defects::Defect,
    model::{App, Model, Pod, Size},
    objects::{Object, node, object, vpa},
    run::Simulation,
};

pub const NAMESPACE: &str = "default";

pub fn apply(cluster: &mut Cluster, kind: Kind, object: Object) {
    let metadata = &object.0["metadata"];
    let uid = format!("uid-{}", crate::text(metadata.get("uid").unwrap_or(&metadata["name"])));
    cluster.apply(kind, kind.decode(&object.with("metadata.uid", uid).0.to_string()).unwrap());
}

/// The version of each object that the cache last received, in a form that is cheap to compare.
#[derive(Default)]
pub struct Watch {
    pods: BTreeMap<String, Pod>,
    others: BTreeMap<(Kind, String), [i64; 4]>,
}

pub fn time(minutes: i64) -> Timestamp {
    Timestamp::UNIX_EPOCH + SignedDuration::from_mins(29_000_000 + minutes)
}

impl Simulation {
    /// Applies every change in the model since the last call to the daemon's cache.
    pub fn sync_cache(&mut self) {
        let node_factor = if self.has(Defect::OverestimatesNodes) { 2 } else { 1 };
        let has_new_kubelets = self.model.has_new_kubelets || self.has(Defect::OverestimatesKubelets);
        let (model, cluster, now) = (&self.model, &mut self.daemon.cluster, self.now);
        self.daemon.now = time(now);
        let mut earlier = std::mem::take(&mut self.watch.others);
        let mut show = |kind, name: &str, fingerprint, manifest: &dyn Fn() -> Object| {
            let has_changed = earlier.remove(&(kind, name.to_owned())) != Some(fingerprint);
            if has_changed && self.defect != Some(Defect::Overlooks(kind)) {
                apply(cluster, kind, manifest());
            }
            self.watch.others.insert((kind, name.to_owned()), fingerprint);
        };
        for (at, app) in model.apps.iter().enumerate() {
            show_app(model, at, app, &mut show);
        }
        for (machine, group) in model.nodes(now) {
            show(Kind::Node, &machine.name, [machine.tainted.unwrap_or(-1); 4], &|| {
                let (cpu, memory) = (format!("{}m", node_factor * group.cpu), node_factor * group.memory());
                let manifest = node(&machine.name, &cpu, &memory.to_string())
                    .with(
                        "status.nodeInfo.kubeletVersion",
                        if has_new_kubelets { "v1.37.0" } else { "v1.34.3" },
                    )
                    .with("metadata.creationTimestamp", machine.ready_at.map(time));
                machine.tainted.into_iter().fold(manifest, tainted_for_removal)
            });
        }
        let (used, cpu) = (model.cpu_charged(), |millis: i64| json!({"cpu": format!("{millis}m")}));
        if let Some(hard) = model.cpu_quota {
            let status = json!({"hard": cpu(hard), "used": cpu(used)});
            show(Kind::ResourceQuota, "q", [used; 4], &|| {
                object("v1", "ResourceQuota", "q").with("status", &status)
            });
        }
        if let Some(most) = model.max_container_cpu {
            let limits = json!([{"type": "Container", "max": cpu(most), "default": cpu(most)}]);
            show(Kind::LimitRange, "r", [0; 4], &|| {
                object("v1", "LimitRange", "r").with("spec.limits", &limits)
            });
        }
        for (kind, name) in earlier.into_keys() {
            cluster.remove(kind, &Key::new(if kind == Kind::Node { "" } else { NAMESPACE }, name));
        }
        self.watch.show_pods(model, cluster, self.defect == Some(Defect::OverlooksLostReadiness));
    }

    pub fn node_groups(&self) -> NodeGroups {
        let usable = self.model.groups.iter().map(|group| {
            let instances = group.machines.iter().map(|machine| Instance {
                id: machine.name.as_str().into(),
                node: machine
                    .ready_at
                    .filter(|ready| *ready <= self.now)
                    .map(|_| machine.name.as_str().into()),
                created: Some(time(machine.created)),
                failure: machine.ready_at.is_none().then(|| "out of stock".into()),
                ..Instance::default()
            });
            let capacity = json!({"cpu": format!("{}m", group.cpu), "memory": group.memory(), "pods": 110});
            let price =
                if self.has(Defect::MistakesDearForCheap) { 100_000 / group.price } else { group.price };
            NodeGroup {
                id: group.id.into(),
                max: group.max,
                version: group.target.to_string().into(),
                target: if self.has(Defect::ForgetsOrders) {
                    group.machines.len() as u32
                } else {
                    group.target
                },
                instances: instances.collect(),
                declared: Declared {
                    capacity: serde_json::from_value(capacity).unwrap(),
                    ..Declared::default()
                },
                prices: GroupPrices {
                    annotated: self.model.consolidates.then(|| (price as f64 / 1000.0).to_string().into()),
                    ..GroupPrices::default()
                },
                ..NodeGroup::default()
            }
        });
        NodeGroups { usable: usable.collect(), ..NodeGroups::default() }
    }
}

impl Watch {
    fn show_pods(&mut self, model: &Model, cluster: &mut Cluster, hides_cramped_pods: bool) {
        let mut earlier = std::mem::take(&mut self.pods);
        for pod in &model.pods {
            let as_if_ready = || Pod { is_ready: true, ready_changed: pod.created, ..pod.clone() };
            let hidden = (hides_cramped_pods && model.is_cramped(pod)).then(as_if_ready);
            let pod = hidden.as_ref().unwrap_or(pod);
            if earlier.remove(&pod.name).as_ref() != Some(pod) {
                apply(cluster, Kind::Pod, pod_manifest(&model.apps[pod.app], pod));
            }
            self.pods.insert(pod.name.clone(), pod.clone());
        }
        earlier.into_keys().for_each(|name| cluster.remove(Kind::Pod, &Key::new(NAMESPACE, name)));
    }
}

fn show_app(
    model: &Model,
    at: usize,
    app: &App,
    show: &mut impl FnMut(Kind, &str, [i64; 4], &dyn Fn() -> Object),
) {
    let of_revision = |revision| model.live_pods(at).filter(|pod| pod.revision == revision).count() as i64;
    let (live, updated, replicas) =
        (model.live_pods(at).count() as i64, of_revision(app.revision), app.replicas as i64);
    let kind = if app.is_stateful { Kind::StatefulSet } else { Kind::Deployment };
    let workload = |kind: Kind, name: &str, replicas: i64| {
        let template = template(app, app.written);
        object("apps/v1", kind.address().kind, name).with("spec.replicas", replicas).with(
            "spec.template",
            json!({"metadata": {"labels": {"app": app.name}}, "spec": template.0["spec"]}),
        )
    };
    show(kind, &app.name, [live, updated, replicas, app.revision.into()], &|| {
        let status =
            json!({"replicas": live, "updatedReplicas": updated, "updateRevision": app.revision.to_string()});
        workload(kind, &app.name, replicas)
            .with("spec.podManagementPolicy", "Parallel")
            .with("spec.strategy.type", if app.may_run_twice { "RollingUpdate" } else { "Recreate" })
            .with("status", status)
    });
    for revision in (1..=app.revision).filter(|_| !app.is_stateful) {
        let name = format!("{}-r{revision}", app.name);
        let wanted =
            if revision == app.revision { (replicas - live + updated).max(0) } else { of_revision(revision) };
        show(Kind::ReplicaSet, &name, [wanted; 4], &|| {
            owned_by(workload(Kind::ReplicaSet, &name, wanted), "Deployment", &app.name)
                .with("spec.template.metadata.labels.pod-template-hash", revision.to_string())
        });
    }
    show(Kind::Vpa, &app.name, [0; 4], &|| {
        vpa(&app.name, app.mode).with("spec.targetRef.kind", kind.to_string())
    });
    if let Some(refused) = app.refused {
        show(Kind::FailedCreate, &app.name, [refused; 4], &|| {
            let (kind, name) = controller(app, app.revision);
            object("v1", "Event", &app.name)
                .with("message", "pods is forbidden: exceeded quota: q")
                .with("lastTimestamp", time(refused))
                .with("involvedObject", json!({"apiVersion": "apps/v1", "kind": kind, "name": name}))
        });
    }
    if app.has_pdb {
        let healthy =
            model.pods.iter().filter(|pod| pod.app == at && pod.is_live() && pod.is_ready).count() as i64;
        let allowed = (healthy - replicas + 1).max(0);
        let status =
            json!({"currentHealthy": healthy, "desiredHealthy": replicas - 1, "disruptionsAllowed": allowed});
        show(Kind::Pdb, &app.name, [healthy, replicas, 0, 0], &|| {
            let budget = object("policy/v1", "PodDisruptionBudget", &app.name);
            budget.with("spec.selector.matchLabels.app", &app.name).with("status", &status)
        });
    }
}

/// The kind and name of the controller that owns the app's pods of this revision.
fn controller(app: &App, revision: u32) -> (&'static str, String) {
    if app.is_stateful {
        ("StatefulSet", app.name.clone())
    } else {
        ("ReplicaSet", format!("{}-r{revision}", app.name))
    }
}

fn owned_by(object: Object, kind: &str, name: &str) -> Object {
    object.with(
        "metadata.ownerReferences",
        json!([{"apiVersion": "apps/v1", "kind": kind, "name": name, "controller": true}]),
    )
}

fn tainted_for_removal(node: Object, since: i64) -> Object {
    let since = time(since).as_second().to_string();
    node.annotated("plimsoll.dev/scale-down", "leaving,cordoned").with("spec.unschedulable", true).with(
        "spec.taints",
        json!([{"key": "ToBeDeletedByClusterAutoscaler", "value": since, "effect": "NoSchedule"}]),
    )
}

fn resources(size: Size) -> Value {
    let mut resources = json!({"requests": {"cpu": format!("{}m", size.cpu), "memory": size.memory}});
    size.cpu_limit.into_iter().for_each(|it| resources["limits"]["cpu"] = format!("{it}m").into());
    size.memory_limit.into_iter().for_each(|it| resources["limits"]["memory"] = it.into());
    resources
}

fn template(app: &App, size: Size) -> Object {
    let mut manifest = object("v1", "Pod", "")
        .with("spec.containers", json!([{"name": "app", "resources": resources(size)}]));
    if app.restarts_for_memory {
        let policy = json!([{"resourceName": "memory", "restartPolicy": "RestartContainer"}]);
        manifest = manifest.with("spec.containers.0.resizePolicy", policy);
    }
    if app.one_per_node {
        let terms = json!([{"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"app": app.name}}}]);
        manifest = manifest
            .with("spec.affinity.podAntiAffinity.requiredDuringSchedulingIgnoredDuringExecution", terms);
    }
    manifest
}

pub fn pod_manifest(app: &App, pod: &Pod) -> Object {
    let manifest = template(app, pod.desired)
        .with("metadata.name", &pod.name)
        .with("metadata.uid", &pod.uid)
        .with("metadata.labels.app", &app.name)
        .with("metadata.annotations", &pod.annotations)
        .with("metadata.creationTimestamp", time(pod.created))
        .with("metadata.deletionTimestamp", pod.gone_at.map(time));
    let (kind, name) = controller(app, pod.revision);
    let label = if app.is_stateful { "controller-revision-hash" } else { "pod-template-hash" };
    let manifest = match pod.is_released {
        true => manifest,
        false => owned_by(manifest, kind, &name)
            .with(&format!("metadata.labels.{label}"), pod.revision.to_string()),
    };
    let Some(node) = &pod.node else {
        let refusal = json!([{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]);
        return manifest.with("status.conditions", refusal);
    };
    let manifest = manifest.with("spec.nodeName", node);
    let Some(started) = pod.started else { return manifest };
    let status = if pod.is_ready { "True" } else { "False" };
    let mut conditions =
        vec![json!({"type": "Ready", "status": status, "lastTransitionTime": time(pod.ready_changed)})];
    conditions.extend(pod.pending_resize.map(|(reason, since)| {
        json!({"type": "PodResizePending", "status": "True", "reason": reason, "lastTransitionTime": time(since)})
    }));
    let kill = pod
        .killed
        .map(|at| json!({"reason": "OOMKilled", "startedAt": time(at - 1), "finishedAt": time(at)}));
    let state =
        if pod.is_down { json!({"waiting": {"reason": "CrashLoopBackOff"}}) } else { json!({"running": {}}) };
    let container = json!({"name": "app", "resources": resources(pod.applied), "state": state, "lastState": {"terminated": kill}});
    manifest.with(
        "status",
        json!({"phase": "Running", "startTime": time(started), "conditions": conditions, "containerStatuses": [container]}),
    )
}
