//! Nodes for pods with resource claims.

use super::*;

const ONE_GPU: &str = "{requests: [{name: r, exactly: {deviceClassName: gpu}}]}";

fn selecting(expression: &str) -> String {
    ONE_GPU.replace("gpu}", &format!("gpu, selectors: [{{cel: {{expression: \"{expression}\"}}}}]}}"))
}

/// The first group declares two GPUs of the model a100, and the second none.
fn with_pods(count: u32, claim: &str) -> Rig {
    let mut rig = Rig::new([group("gpus", small()), group("plain", small())]);
    rig.world.configure(
        "nodes: {devices: {gpus: [{driver: gpu.io, count: 2, attributes: {model: {string: a100}}}]}}",
    );
    rig.world.claim_template("gpu", claim);
    rig.pending(count, pod("").requests("100m", "1Mi").claiming("gpu"));
    rig
}

#[test]
fn a_group_at_zero_grows_by_its_declared_devices_and_only_for_pods_that_claim_them() {
    assert_eq!(with_pods(5, ONE_GPU).growth(), ["gpus 0->3"]);
    assert_eq!(with_pods(0, ONE_GPU).pending(1, pod("").requests("1", "1Gi")).growth(), ["plain 0->1"]);
}

#[test]
fn a_daemon_sets_claim_takes_a_device_of_each_new_node() {
    let mut rig = with_pods(3, ONE_GPU);
    let spec = pod("").claiming("gpu").0["spec"].take();
    rig.world.add(object("apps/v1", "DaemonSet", "agent").with("spec.template.spec", spec));
    assert_eq!(rig.growth(), ["gpus 0->3"]);
}

#[test]
fn the_cheapest_group_for_all_the_devices_is_chosen() {
    for (pods, expected) in [(1, "one 0->1"), (8, "eight 0->1")] {
        let mut rig = with_pods(pods, ONE_GPU);
        rig.groups = vec![group("one", small()), group("eight", small())];
        let devices = "{one: [{driver: gpu.io, count: 1}], eight: [{driver: gpu.io, count: 8}]}";
        rig.world
            .configure(&format!("nodes: {{devices: {devices}, prices: {{groups: {{one: 1, eight: 6}}}}}}"));
        assert_eq!(rig.growth(), [expected]);
    }
}

#[test]
fn a_new_node_is_starting_until_its_driver_has_published_its_devices() {
    let mut rig = with_pods(2, ONE_GPU);
    assert_eq!(rig.growth(), ["gpus 0->1"]);
    assert_eq!(rig.join("a", small()).growth(), NOTHING);
    assert!(
        rig.answer().ends_with("node a still has no ResourceSlice from the driver gpu.io"),
        "{}",
        rig.answer()
    );
    rig.world.gpus("a", 2, "a100");
    assert!(rig.answer().starts_with("FitsExistingNode"));
}

#[test]
fn a_driver_that_never_comes_backs_the_group_off() {
    let mut rig = with_pods(1, ONE_GPU);
    rig.growth();
    rig.join("a", small()).growth();
    rig.world.advance("16m");
    assert_eq!(rig.growth(), NOTHING);
    assert!(
        rig.world.cluster.state().groups["gpus"].backoff.as_ref().unwrap().cause.contains("no ResourceSlice")
    );
}

#[test]
fn devices_are_learnt_from_a_member_without_its_serial_numbers() {
    for (selector, expected) in [("model == 'h100'", &["gpus 1->2"][..]), ("uuid == 'a-0'", &[])] {
        let mut rig = with_pods(1, &selecting(&format!("device.attributes['gpu.io'].{selector}")));
        rig.join("a", small()).fill("a").world.gpus("a", 1, "h100");
        rig.world.add(pod("old").claiming("gpu").running_on("a")).allocate("old", "gpu", "a", 0);
        assert_eq!(rig.growth(), expected);
    }
}

/// Each node is an hour older than the next. `true` gives a node the label of a GPU node, and one GPU that is in use.
fn with_members(have_gpus: &[bool]) -> Rig {
    let mut rig = with_pods(1, ONE_GPU);
    rig.world.configure("{}");
    for (at, has_gpu) in have_gpus.iter().enumerate() {
        let name = format!("n{at}");
        let node = if *has_gpu { small().labelled("cluster-api/accelerator", "a100") } else { small() };
        rig.join(&name, node).world.gpus(&name, usize::from(*has_gpu), "a100").advance("1h");
        if *has_gpu {
            rig.world.add(pod(&name).claiming("gpu").running_on(&name)).allocate(&name, "gpu", &name, 0);
        }
    }
    rig
}

#[test]
fn published_devices_make_a_labelled_node_ready_and_one_node_without_them_does_not_erase_them() {
    assert_eq!(with_members(&[true; 4]).growth(), ["gpus 4->5"]);
    assert_eq!(with_members(&[true, true, false]).growth(), ["gpus 3->4"]);
}

#[test]
fn a_driver_is_forgotten_once_two_settled_nodes_lack_it() {
    for (count, is_kept) in [(1, true), (2, false)] {
        let mut rig = with_members(&vec![true; count]);
        rig.groups[0].max = count as u32;
        rig.pass();
        for name in (0..count).map(|at| format!("n{at}")) {
            rig.world.add(small().named(&name)).gpus(&name, 0, "");
        }
        assert_eq!(rig.answer().starts_with("GroupAtMaximum"), is_kept, "{}", rig.answer());
    }
}

#[test]
fn a_pod_is_told_which_claim_and_selector_no_group_meets() {
    assert_eq!(
        with_pods(1, &selecting("device.attributes['gpu.io'].model == 'h100'")).answer(),
        "TooFewDevices: a new node of group gpus could not take it: resource claim gpu needs 1 device of class gpu for its \
         request r with the selector `device.attributes['gpu.io'].model == 'h100'`, and the node has none. No node of the \
         group has been seen; if its nodes have such devices, describe them in nodes.devices. 1 other group is ruled out \
         by its resource claims."
    );
    assert_eq!(with_pods(1, &selecting("device.attributes['gpu.io'].size > 1")).growth(), NOTHING);
}

#[test]
fn a_new_node_that_plimsoll_did_not_order_is_awaited_too() {
    let mut rig = with_pods(1, ONE_GPU);
    rig.join("a", small()).world.advance("2m");
    assert_eq!(rig.growth(), NOTHING);
    assert!(rig.answer().contains("no ResourceSlice"), "{}", rig.answer());
    rig.world.advance("16m");
    assert_eq!(rig.growth(), ["gpus 1->2"]);
}

#[test]
fn one_node_with_a_failed_device_does_not_lower_the_groups_count() {
    let both = ONE_GPU.replace("gpu}", "gpu, count: 2}");
    for (counts, grows) in [(&[2, 2, 1][..], true), (&[2, 1, 2], true), (&[2, 1], true), (&[2, 1, 1], false)]
    {
        let mut rig = with_pods(1, &both);
        for (at, count) in counts.iter().enumerate() {
            let name = format!("n{at}");
            rig.join(&name, small()).world.gpus(&name, *count, "a100").advance("1h");
            rig.world.add(pod(&name).requests("4", "1Gi").running_on(&name));
        }
        assert_eq!(!rig.growth().is_empty(), grows, "{counts:?}");
    }
}
