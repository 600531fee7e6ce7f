//! Things going wrong around the daemon. Nothing may be lost, done twice or wrongly disrupted.

mod api_server;
mod certificates;
mod events;
mod replicas;

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use serde_json::{Value, json};

use crate::{
    FAST,
    testbed::{
        Daemon, LEASE, PodState, STATE, Service, Testbed,
        objects::{Object, deployment, machine_deployment, object, vpa},
        proxy::Handling,
        text, wait_for, wait_until,
    },
};

fn replica(bed: &Testbed, service: &Service) -> Daemon {
    service.add(bed.launch_beside(&bed.kubeconfig_of("plimsoll", "plimsoll"), &[]))
}

/// Four pods of 100m that use 500m.
fn starved(bed: &Testbed) {
    bed.create(&deployment("web", 4, "100m", "50Mi").using("500m", "60Mi"));
    bed.wait_until_ready("web", 4);
}

/// Waits until those are all at their target, and checks that each was replaced once, within the budget.
fn assert_replaced_once(bed: &Testbed, daemon: &Daemon) {
    wait_until("the pods at the right size", 4.0, || {
        daemon.metric("plimsoll_updater_pods{reason=\"RightSize\"}")
    });
    bed.wait_until_ready("web", 4);
    daemon.wait_for_passes("updater", 2);
    assert_eq!(evictions(bed), 4);
    assert!(bed.kubelets.fewest_ready("web", 4) >= Some(2));
}

fn evictions(bed: &Testbed) -> usize {
    bed.kubelets.history("web").iter().filter(|it| it.state == PodState::Terminating).count()
}

/// A pod that admission gives 700m.
fn sizeable(bed: &Testbed) -> Object {
    let owner = json!({"apiVersion": "example.com/v1", "kind": "Widget", "name": "w", "uid": "1", "controller": true});
    let target = json!({"apiVersion": "example.com/v1", "kind": "Widget", "name": "w"});
    bed.recommend(vpa("widget", "Initial").with("spec.targetRef", target), "app: {cpu: 700m}");
    let pod = object("v1", "Pod", "w-1").with("metadata.ownerReferences", [owner]);
    let pod = pod.with("spec.containers", json!([{"name": "app", "image": "app"}]));
    wait_until("a sized pod", true, || is_sized(bed, &pod));
    pod
}

fn is_sized(bed: &Testbed, pod: &Object) -> bool {
    bed.dry_run(pod).unwrap()["spec"]["containers"][0]["resources"]["requests"]["cpu"] == "700m"
}

/// Has pods admitted without a pause during `upset`, and checks that every one was sized.
fn no_pod_is_missed<T>(bed: &Testbed, upset: impl FnOnce() -> T) -> T {
    struct Flag<'a>(&'a AtomicBool);
    impl Drop for Flag<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let (pod, is_over) = (sizeable(bed), AtomicBool::new(false));
    thread::scope(|scope| {
        let admit = || {
            std::iter::from_fn(|| (!is_over.load(Ordering::Relaxed)).then(|| is_sized(bed, &pod)))
                .collect::<Vec<_>>()
        };
        let (load, flag) = (scope.spawn(admit), Flag(&is_over));
        let outcome = upset();
        drop(flag);
        let sized = load.join().unwrap();
        let missed = sized.iter().filter(|it| !**it).count();
        assert!(sized.len() > 50 && missed == 0, "{missed} of {} pods were missed", sized.len());
        outcome
    })
}
