//! Running beside the upstream VPA, taking over from it, and using its CRDs.

use jiff::Timestamp;
use serde_json::json;

use crate::{
    history::checkpoint,
    testbed::{
        Testbed,
        objects::{deployment, object, vpa},
        wait_until,
    },
};

#[test]
fn beside_upstream_nothing_is_written_and_when_it_goes_its_last_checkpoint_is_taken_up() {
    let bed = Testbed::new();
    bed.configure("recommender: {interval: 1s, checkpointInterval: 1s}\nupdater: {interval: 1s}");
    let recommender = deployment("autoscaler", 1, "50m", "50Mi")
        .with("spec.template.spec.containers.0.image", "registry.k8s.io/autoscaling/vpa-recommender:1.7.1");
    bed.kubectl(&[
        "create",
        "clusterrolebinding",
        "vpa",
        "--clusterrole=plimsoll",
        "--serviceaccount=default:default",
    ]);
    let renewed = format!("{:.6}", Timestamp::now() + jiff::SignedDuration::from_mins(5));
    let lease = object("coordination.k8s.io/v1", "Lease", "vpa-admission-controller")
        .with("metadata.namespace", "kube-system")
        .with("spec.renewTime", renewed);
    let autoscaler = vpa("web", "Recreate");
    for object in
        [&recommender, &lease, &autoscaler, &deployment("web", 2, "100m", "50Mi").using("500m", "500Mi")]
    {
        bed.create(object);
    }
    let published = json!({"containerName": "app", "target": {"cpu": "1"}, "lowerBound": {"cpu": "1"}});
    let status = json!({"status": {"recommendation": {"containerRecommendations": [published]}}});
    let untouched = bed.api.patch(&format!("{}/status", autoscaler.path()), status);
    bed.wait_until_ready("autoscaler", 1);
    bed.wait_until_ready("web", 2);

    let mut daemon = bed.start_daemon();
    bed.wait_for_event("UpstreamActive", "its recommender runs as pod default/autoscaler-");
    bed.kubectl(&["scale", "deployment/web", "--replicas=3"]);
    for pod in bed.wait_until_ready("web", 3) {
        assert_eq!(pod["spec"]["containers"][0]["resources"]["requests"]["cpu"], "100m");
    }
    daemon.wait_for_passes("recommender", 2);
    daemon.signal("TERM");
    assert!(daemon.wait_for_exit().success());

    bed.api.delete(&recommender.path());
    let daemon = bed.start_daemon();
    daemon.wait_for_passes("updater", 2);
    assert_eq!(daemon.metric("plimsoll_updater_pods{reason=\"UpstreamActive\"}"), 3.0);
    assert_eq!(bed.vpa("web"), untouched);
    assert_eq!(bed.api.list(&checkpoint("web").collection()).len(), 0);
    assert_eq!(bed.kubelets.fewest_ready("web", 3), Some(3));

    bed.create(&checkpoint("web"));
    bed.api.delete(&lease.path());
    bed.wait_for_event("EvictedByVPA", "2406m");
    assert_eq!(daemon.metric("plimsoll_upstream_active"), 0.0);
}

/// Takes the status subresource out of the VPA's CRD.
pub fn use_an_old_crd(bed: &Testbed, keeps_observed_generation: bool) {
    let path =
        "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/verticalpodautoscalers.autoscaling.k8s.io";
    let mut versions = bed.api.get(path)["spec"]["versions"].take();
    versions[0]["subresources"] = json!({});
    if !keeps_observed_generation {
        let status = &mut versions[0]["schema"]["openAPIV3Schema"]["properties"]["status"]["properties"];
        status.as_object_mut().unwrap().remove("observedGeneration").unwrap();
    }
    let canary = vpa("canary", "Off");
    bed.create(&canary);
    bed.api.patch(path, json!({"spec": {"versions": versions}}));
    // The API server answers 503 for a moment as it takes up the changed CRD.
    wait_until("the answer for the subresource", Some(404), || {
        bed.api.try_get(&format!("{}/status", canary.path())).err().map(|it| it.code)
    });
    bed.api.delete(&canary.path());
}

#[test]
fn an_old_crd_without_a_status_subresource_serves_and_causes_no_repeated_writes() {
    for keeps_observed_generation in [false, true] {
        let bed = Testbed::new();
        use_an_old_crd(&bed, keeps_observed_generation);
        bed.configure("recommender: {interval: 1s}");
        bed.create(&vpa("web", "Off"));
        bed.create(&deployment("web", 1, "100m", "50Mi").using("5m", "60Mi"));
        let daemon = bed.start_daemon();
        bed.wait_for_condition("web", "RecommendationProvided", "True");
        daemon.wait_for_passes("recommender", 1);
        let writes = daemon.metric("plimsoll_status_writes_total");
        daemon.wait_for_passes("recommender", 2);
        assert_eq!(daemon.metric("plimsoll_status_writes_total"), writes);
        let web = bed.vpa("web");
        let expected = if keeps_observed_generation { &web["metadata"]["generation"] } else { &json!(null) };
        assert_eq!(&web["status"]["observedGeneration"], expected);
    }
}
