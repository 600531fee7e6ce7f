//! Growth under a ResourceQuota never costs a workload the replicas that it would have had without plimsoll.

use super::*;

fn add_quota(bed: &Testbed, cpu: &str) {
    let quota = object("v1", "ResourceQuota", "team").with("spec.hard.cpu", cpu);
    bed.create(&quota);
    wait_until("the quota's status", true, || bed.api.get(&quota.path())["status"]["used"].is_object());
}

#[test]
fn growth_leaves_an_hpa_its_room_and_suspended_jobs_hold_none() {
    let (daemon, bed) = start(FAST);
    add_quota(&bed, "4");
    let mut template = deployment("", 1, "3", "1Gi").0["spec"]["template"]["spec"].take();
    template["restartPolicy"] = "Never".into();
    let job = json!({"template": {"spec": template}});
    bed.create(&object("batch/v1", "Job", "queued").with("spec", &job).with("spec.suspend", true));
    let schedule = json!({"suspend": true, "schedule": "0 0 1 1 *", "jobTemplate": {"spec": job}});
    bed.create(&object("batch/v1", "CronJob", "retired").with("spec", schedule));
    let hpa = "{scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: web}, maxReplicas: 12, \
               metrics: [{type: Pods, pods: {metric: {name: queue}, target: {type: AverageValue, averageValue: 1}}}]}";
    bed.create(&object("autoscaling/v2", "HorizontalPodAutoscaler", "web").with("spec", yaml(hpa)));
    run(&bed, &small("web", 2), vpa("web", "InPlace"), "{cpu: 3}");
    // Ten more replicas of 100m leave 3 cores for these two and a rollout's one.
    wait_for_cpu(&bed, "web", &["1"; 2]);

    daemon.wait_for_passes("updater", 1);
    bed.kubectl(&["scale", "deployment/web", "--replicas=12"]);
    bed.wait_until_ready("web", 12);
    assert_eq!(bed.events("FailedCreate"), [""; 0]);
}

#[test]
fn growth_is_given_back_when_the_quota_refuses_a_scale_up_or_a_rollout() {
    let (daemon, bed) = start(FAST);
    add_quota(&bed, "3");
    bed.recommend(vpa("web", "Initial"), "app: {cpu: 1}");
    bed.create(&small("api", 0));
    bed.create(&small("web", 0));
    daemon.wait_for_passes("updater", 1);
    bed.kubectl(&["scale", "deployment/web", "--replicas=2"]);
    wait_for_cpu(&bed, "web", &["1"; 2]);

    bed.kubectl(&["scale", "deployment/api", "--replicas=14"]);
    bed.wait_until_ready("api", 14);
    bed.wait_for_event("InPlaceResizedByVPA", "ResourceQuota team refuses the pods of ReplicaSet api-");
    wait_for_cpu(&bed, "web", &["775m"; 2]);

    bed.kubectl(&["set", "resources", "deployment/api", "--requests=cpu=180m"]);
    bed.kubectl(&["rollout", "status", "deployment/api", "--timeout=150s"]);
    assert_eq!(evictions(&bed, "web"), 0);
}
