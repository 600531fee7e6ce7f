use serde_json::json;

use crate::testbed::{
    Testbed,
    objects::{vpa, yaml},
};

#[test]
fn a_new_fault_is_refused_with_its_field_and_mend_and_an_old_one_may_stay() {
    let bed = Testbed::new();
    let policies = |list| vpa("web", "Off").with("spec.resourcePolicy.containerPolicies", yaml(list));
    let old = policies("[{containerName: app}, {containerName: app}]");
    bed.create(&old);
    let _daemon = bed.start_daemon();

    let faulty = policies(
        "[{containerName: app, minAllowed: {cpu: 2}, maxAllowed: {cpu: 1}, controlledResources: [gpu]}]",
    );
    let refusal = bed.dry_run(&faulty.with("metadata.name", "new")).unwrap_err();
    assert_eq!(refusal.code, 422);
    for expected in [
        "spec.resourcePolicy.containerPolicies[0].maxAllowed[cpu]: 1 is below minAllowed (2); raise it",
        "containerPolicies[0].controlledResources[0]: \"gpu\" cannot be sized; write cpu or memory",
    ] {
        assert!(refusal.message.contains(expected), "{refusal:?}");
    }

    bed.api.patch(&old.path(), json!({"spec": {"updatePolicy": {"updateMode": "Initial"}}}));
    let refusal =
        bed.api.try_patch(&old.path(), json!({"spec": {"updatePolicy": {"minReplicas": 0}}})).unwrap_err();
    assert!(
        refusal.message.contains("minReplicas") && !refusal.message.contains("containerName"),
        "{refusal:?}"
    );
}
