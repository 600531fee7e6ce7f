use crate::{
    api::VpaStatus,
    cluster::fixture::{Draft, World, vpa},
    model::Resource,
    recommend::Histories,
};

/// A VPA with this CPU recommendation. The pods in these tests request 500m.
fn with_cpu(lower: &str, target: &str, upper: &str) -> Draft {
    let entry = "status.recommendation.containerRecommendations.0";
    vpa("web")
        .recommends("app", target, "1Gi")
        .with(&format!("{entry}.lowerBound.cpu"), lower)
        .with(&format!("{entry}.upperBound.cpu"), upper)
}

/// Computes the recommendations in `latest` in rotation, one a minute, and returns the first minute in which the
/// published recommendation is replaced.
fn first_write(published: Draft, latest: &[Draft]) -> Option<usize> {
    let (mut world, mut histories) = (World::default(), Histories::default());
    world.deployment("web", 2, "500m", "1Gi").add(published);
    (0..40).position(|minute| {
        let status: VpaStatus =
            serde_json::from_value(latest[minute % latest.len()].0["status"].clone()).unwrap();
        let (now, vpa) = (world.advance("1m").now, world.vpa("web"));
        let status = histories.worth_publishing(&world.cluster, &world.settings, &vpa, status, now);
        assert!(status.container("app").is_some_and(|it| it.target.get(Resource::Cpu).is_some()));
        status != vpa.status
    })
}

#[test]
fn a_change_that_someone_would_act_on_is_published_at_once() {
    let published = || with_cpu("400m", "520m", "2");
    assert_eq!(first_write(published(), &[with_cpu("400m", "700m", "2")]), Some(0), "a large step");
    assert_eq!(
        first_write(published(), &[with_cpu("510m", "520m", "2")]),
        Some(0),
        "the pods leave their bounds"
    );
    let starved = with_cpu("600m", "700m", "2");
    assert_eq!(
        first_write(starved, &[with_cpu("600m", "750m", "2")]),
        Some(0),
        "the pods are about to be resized"
    );
    let low_confidence = with_cpu("400m", "550m", "2")
        .with_yaml("status.conditions", "[{type: LowConfidence, status: 'True'}]");
    assert_eq!(first_write(published(), &[low_confidence]), Some(0), "a condition changes too");
}

#[test]
fn a_small_change_waits_until_it_has_settled_or_the_status_is_old() {
    let published = || with_cpu("400m", "520m", "2");
    assert_eq!(first_write(published(), &[with_cpu("400m", "550m", "2")]), Some(5));
    assert_eq!(first_write(published(), &[with_cpu("400m", "550m", "2"), published()]), Some(30));
    assert_eq!(first_write(published(), &[with_cpu("450m", "520m", "1")]), Some(30));
}

#[test]
fn a_target_settles_although_another_keeps_flipping() {
    let target = "status.recommendation.containerRecommendations.0.target.memory";
    let settled = || with_cpu("400m", "550m", "2");
    assert_eq!(
        first_write(with_cpu("400m", "520m", "2"), &[settled(), settled().with(target, "1050Mi")]),
        Some(5)
    );
}

#[test]
fn a_small_change_that_follows_an_edit_is_published_at_once() {
    let (mut world, mut histories) = (World::default(), Histories::default());
    world.deployment("web", 2, "500m", "1Gi");
    let latest: VpaStatus = serde_json::from_value(with_cpu("400m", "550m", "2").0["status"].take()).unwrap();
    let published = with_cpu("400m", "520m", "2");
    let edited = published.clone().annotated("plimsoll.dev/model", "adaptive");
    for (autoscaler, is_written) in [(published, false), (edited, true)] {
        let vpa = world.add(autoscaler).vpa("web");
        let status =
            histories.worth_publishing(&world.cluster, &world.settings, &vpa, latest.clone(), world.now);
        assert_eq!(status != vpa.status, is_written);
    }
}
