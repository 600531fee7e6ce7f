use super::*;
use crate::cluster::fixture::{Draft, World, pod, vpa};

fn sized(template: Draft, autoscaler: Draft) -> Vec<String> {
    let mut world = World::default();
    world.deployment_of("web", 1, &template).add(autoscaler);
    let sized = size(&world.cluster, &world.pod("web-0")).unwrap();
    changes(&sized.written, &sized.spec).iter().map(Change::to_string).collect()
}

#[test]
fn limits_keep_their_ratio_and_what_is_not_controlled_is_not_written() {
    let template = pod("").requests("100m", "256Mi").limits("1", "1Gi");
    let autoscaler = vpa("web").policy("controlledResources: [cpu]").recommends("app", "587m", "1Gi");
    assert_eq!(sized(template, autoscaler), ["app cpu request 100m -> 587m", "app cpu limit 1 -> 5870m"]);
}

#[test]
fn a_request_never_passes_a_limit_that_is_not_controlled() {
    let template = pod("").requests("1", "1Gi").limits("10", "1Gi");
    let autoscaler = vpa("web").policy("controlledValues: RequestsOnly").recommends("app", "10350m", "2Gi");
    assert_eq!(sized(template, autoscaler), ["app cpu request 1 -> 10"]);
}

#[test]
fn with_low_confidence_a_pod_grows_and_does_not_shrink() {
    let autoscaler = vpa("web")
        .recommends("app", "587m", "250Mi")
        .with_yaml("status.conditions", "[{type: LowConfidence, status: 'True'}]");
    assert_eq!(sized(pod("").requests("100m", "1Gi"), autoscaler), ["app cpu request 100m -> 587m"]);
}
