//! Properties of sizing that hold for every generated case. A cluster test checks the same
//! cases against the API server.

use std::collections::BTreeMap;

use plimsoll::internals::{Change, Cluster, Originals, Qos, Settings, SizedPod, Sizer, changes, originals};
use serde_json::{Value, json};

use crate::{generator::*, kind_of};

/// Calls `check` with a function that sizes a pod, the pod, and its size.
fn for_each_sized_pod(mut check: impl FnMut(&dyn Fn(&Value) -> SizedPod, &Value, SizedPod)) {
    let mut changed = 0;
    for seed in 0..300 {
        let Namespace { rules, cases } = namespace(seed, 10);
        let (mut cluster, settings) = (Cluster::new("plimsoll".into()), Settings::parse("").unwrap());
        let allocatable =
            json!({"cpu": quantity(0, NODE_STEPS * STEP[0]), "memory": NODE_STEPS * STEP[1], "pods": 110});
        let node = json!({
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {"name": "a"},
            "status": {"allocatable": allocatable, "conditions": [{"type": "Ready", "status": "True"}]},
        });
        for object in rules.iter().chain(cases.iter().map(|case| &case.vpa)).chain([&node]) {
            let kind = kind_of(object).unwrap();
            cluster.apply(kind, kind.decode(&object.to_string()).unwrap());
        }
        let size =
            |pod: &Value| Sizer::new(&cluster, &settings).size(&serde_json::from_value(pod.clone()).unwrap());
        for Case { pod, .. } in &cases {
            let Ok(sized) = size(pod) else { continue };
            changed += usize::from(sized.spec != sized.written);
            check(&|pod| size(pod).unwrap(), pod, sized);
        }
    }
    assert!(changed > 1500, "only {changed} pods were sized");
}

#[test]
fn sizing_a_sized_pod_changes_nothing() {
    for_each_sized_pod(|size, pod, sized| {
        let mut admitted = pod.clone();
        let mut containers = sized.spec.containers.iter();
        for list in ["initContainers", "containers"] {
            for container in admitted["spec"][list].as_array_mut().unwrap() {
                container["resources"] = json!(containers.next().unwrap().resources);
            }
        }
        let record = json!(originals(&changes(&sized.written, &sized.spec))).to_string();
        admitted["metadata"]["annotations"][Originals::ANNOTATION] = record.into();
        assert_eq!(size(&admitted), sized, "{pod}");
    });
}

#[test]
fn the_order_of_containers_does_not_matter() {
    let by_name = |sized: &SizedPod| -> BTreeMap<_, _> {
        sized.spec.containers.iter().map(|it| (it.name.clone(), it.resources.clone())).collect()
    };
    for_each_sized_pod(|size, pod, sized| {
        let mut reordered = pod.clone();
        reordered["spec"]["containers"].as_array_mut().unwrap().reverse();
        let again = size(&reordered);
        assert_eq!((by_name(&again), &again.caps), (by_name(&sized), &sized.caps), "{pod}");
    });
}

#[test]
fn only_whole_positive_units_are_written_and_guaranteed_is_kept() {
    for_each_sized_pod(|_, pod, sized| {
        for Change { resource, to, .. } in changes(&sized.written, &sized.spec) {
            let to = to.unwrap();
            assert!(to.is_positive() && resource.quantity(resource.amount(to)) == to, "{to} in {pod}");
        }
        assert!(sized.written.qos() != Qos::Guaranteed || sized.spec.qos() == Qos::Guaranteed, "{pod}");
    });
}
