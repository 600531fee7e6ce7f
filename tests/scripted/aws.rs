//! Against scripted replies, for what moto cannot be made to say.

use std::sync::Arc;

use aws_credential_types::Credentials;
use parking_lot::Mutex as Lock;
use serde_json::json;

use plimsoll::internals::*;

use crate::server::serve;

/// The path or the form of each call, decoded.
pub type Calls = Arc<Lock<Vec<String>>>;

/// `script` is given each call, and how many like it came before. Prices are off unless `settings` names them.
pub async fn scripted(
    settings: &str,
    script: impl Fn(&str, usize) -> (u16, String) + Send + Sync + 'static,
) -> (Aws, Calls) {
    let calls = Calls::default();
    let log = calls.clone();
    let endpoint = serve(move |call| {
        let reply = script(&call, log.lock().iter().filter(|it| **it == call).count());
        log.lock().push(call);
        reply
    })
    .await;
    let (has_prices, mut settings) = (
        settings.contains("prices"),
        Settings::parse(&format!("nodes: {{aws: {settings}}}")).unwrap().nodes.aws,
    );
    settings.prices &= has_prices;
    let credentials = Credentials::new("id", "secret", Some("token".into()), None, "test");
    (Aws::at_endpoint(settings, "eu-west-1".into(), credentials, endpoint), calls)
}

pub async fn list(aws: &Aws) -> Result<NodeGroups, impl std::error::Error> {
    aws.groups(&Cluster::new("plimsoll".into())).await
}

fn page(action: &str, list: &str, members: &[String], token: &str) -> (u16, String) {
    let members = joined(members.iter().map(|it| format!("<member>{it}</member>")), "");
    (
        200,
        format!(
            "<R><{action}Result><{list}>{members}</{list}><NextToken>{token}</NextToken></{action}Result></R>"
        ),
    )
}

pub fn groups(members: &[String]) -> (u16, String) {
    page("DescribeAutoScalingGroups", "AutoScalingGroups", members, "")
}

pub fn asg(name: &str, desired: u32, more: &str) -> String {
    format!(
        "<AutoScalingGroupName>{name}</AutoScalingGroupName><MinSize>0</MinSize><MaxSize>9</MaxSize>\
         <DesiredCapacity>{desired}</DesiredCapacity>{more}"
    )
}

fn members(states: &[&str]) -> String {
    let members = states.iter().zip(1..).map(|(state, at)| {
        format!("<member><InstanceId>i-{at}</InstanceId><AvailabilityZone>z</AvailabilityZone><LifecycleState>{state}</LifecycleState></member>")
    });
    format!("<Instances>{}</Instances>", joined(members, ""))
}

fn tagged(tags: &[(&str, &str)]) -> String {
    let tags =
        tags.iter().map(|(key, value)| format!("<member><Key>{key}</Key><Value>{value}</Value></member>"));
    format!("<Tags>{}</Tags>", joined(tags, ""))
}

pub fn mixed(overrides: &[&str]) -> String {
    format!(
        "<MixedInstancesPolicy><LaunchTemplate><LaunchTemplateSpecification><LaunchTemplateId>lt-1</LaunchTemplateId>\
         </LaunchTemplateSpecification><Overrides>{}</Overrides></LaunchTemplate></MixedInstancesPolicy>",
        joined(overrides.iter().map(|it| format!("<member>{it}</member>")), "")
    )
}

pub fn error(status: u16, code: &str, message: &str) -> (u16, String) {
    (
        status,
        format!(
            "<ErrorResponse><Error><Code>{code}</Code><Message>{message}</Message></Error></ErrorResponse>"
        ),
    )
}

async fn resize(aws: &Aws, (target, to): (u32, u32), to_remove: &[&str]) -> Result<(), ResizeError> {
    let to_remove: Vec<_> = to_remove.iter().map(|id| format!("aws:///z/{id}").into()).collect();
    let group = NodeGroup { id: "a".into(), target, ..NodeGroup::default() };
    aws.resize(
        &Cluster::new("plimsoll".into()),
        ResizeRequest { group: &group, to, to_remove: &to_remove, may_write: &|| true },
    )
    .await
}

fn writes(calls: &Calls) -> Vec<String> {
    let calls = calls.lock();
    calls
        .iter()
        .filter(|it| !it.contains("Describe"))
        .map(|it| it.replace("Version=2011-01-01 ", ""))
        .collect()
}

const ONE: &str = "{groups: [{name: a}]}";
const TEMPLATE: &str = "k8s.io/cluster-autoscaler/node-template/";

#[tokio::test]
async fn names_go_in_batches_and_an_empty_page_is_not_the_last() {
    let names: Vec<_> = (0..150).map(|at| json!({"name": format!("g{at}"), "max": 20})).collect();
    let (aws, calls) =
        scripted(&json!({"groups": names, "tags": ["on", "team=ml"]}).to_string(), |call, _| {
            if call.contains("Filters") && !call.contains("NextToken=a&b") {
                return page("DescribeAutoScalingGroups", "AutoScalingGroups", &[], "a&amp;b");
            } else if call.contains("Filters") {
                let ours = asg("ours", 0, &tagged(&[("on", ""), ("team", "ml")]));
                return groups(&[ours, asg("theirs", 0, &tagged(&[("on", "true")]))]);
            }
            let names = call
                .split(' ')
                .filter_map(|pair| pair.strip_prefix("AutoScalingGroupNames")?.split_once('='));
            groups(
                &names
                    .filter(|(_, name)| *name != "g7")
                    .map(|(_, name)| asg(name, 0, ""))
                    .collect::<Vec<_>>(),
            )
        })
        .await;
    let found = list(&aws).await.unwrap();
    assert_eq!((found.usable.len(), found.get("theirs"), found.get("g149").unwrap().max), (150, None, 9));
    assert_eq!(
        json!(found.broken),
        json!([{"id": "g7", "problem": "there is no such Auto Scaling group in eu-west-1"}])
    );
    let calls = calls.lock();
    assert_eq!(calls.iter().map(|it| it.matches("GroupNames").count()).collect::<Vec<_>>(), [100, 50, 0, 0]);
    assert!(
        calls[2]
            .contains("1.Name=tag-key Filters.member.1.Values.member.1=on Filters.member.2.Name=tag:team")
    );
}

#[tokio::test]
async fn a_launch_configuration_names_the_type_as_a_template_does() {
    let (aws, _) = scripted(ONE, |call, _| {
        if call.contains("LaunchConfigurationNames.member.1=old") {
            let member = "<ImageId>ami-1</ImageId><InstanceType>m5.large</InstanceType>".into();
            page("DescribeLaunchConfigurations", "LaunchConfigurations", &[member], "")
        } else if call.contains("DescribeInstanceTypes") && call.contains("m5.large") {
            let described = "<vCpuInfo><defaultVCpus>2</defaultVCpus></vCpuInfo><memoryInfo><sizeInMiB>8192</sizeInMiB></memoryInfo>";
            (200, format!("<R><instanceTypeSet><item>{described}</item></instanceTypeSet></R>"))
        } else {
            groups(&[asg("a", 0, "<LaunchConfigurationName>old</LaunchConfigurationName>")])
        }
    })
    .await;
    let declared = list(&aws).await.unwrap().usable.remove(0).declared;
    assert_eq!(json!(declared.capacity), json!({"cpu": "2", "memory": "8Gi"}));
}

#[tokio::test]
async fn a_template_is_the_least_of_the_types_under_the_tags_and_the_managed_group() {
    let (aws, calls) = scripted(ONE, |call, _| {
        let described = |cpus, mebibytes, gpus| {
            format!(
                "<item><vCpuInfo><defaultVCpus>{cpus}</defaultVCpus></vCpuInfo><memoryInfo><sizeInMiB>{mebibytes}</sizeInMiB></memoryInfo>\
                 <processorInfo><supportedArchitectures><item>arm64</item></supportedArchitectures></processorInfo>\
                 <gpuInfo><gpus><item><manufacturer>NVIDIA</manufacturer><count>{gpus}</count></item></gpus></gpuInfo></item>"
            )
        };
        let key = |rest| format!("{TEMPLATE}{rest}");
        if call.contains("DescribeInstanceTypes") {
            (200, format!("<R><instanceTypeSet>{}{}</instanceTypeSet></R>", described(8, 16384, 1), described(4, 32768, 2)))
        } else if call == "/clusters/prod/node-groups/ml" {
            let taints = json!([{"key": "ml", "effect": "NO_EXECUTE"}]);
            (200, json!({"nodegroup": {"labels": {"team": "ml"}, "taints": taints, "capacityType": "SPOT", "tags": null}}).to_string())
        } else {
            let tags = tagged(&[
                (&key("label/team"), "old"),
                (&key("taint/gpu"), ":NoSchedule"),
                (&key("taint/odd"), "true"),
                (&key("resources/ephemeral-storage"), "100Gi"),
                (&key("autoscaling-options/scaledownunneededtime"), "1m0s"),
                ("eks:cluster-name", "prod"),
                ("eks:nodegroup-name", "ml"),
            ]);
            let zones = "<AvailabilityZones><member>b</member><member>a</member></AvailabilityZones>";
            let types = mixed(&["<InstanceType>x</InstanceType>", "<InstanceType>y</InstanceType>"]);
            groups(&[asg("a", 0, &(tags + zones + &types))])
        }
    })
    .await;
    let group = list(&aws).await.unwrap().usable.remove(0);
    let declared = &group.declared;
    assert_eq!(
        json!(declared.capacity),
        json!({"cpu": "4", "memory": "16Gi", "nvidia.com/gpu": "1", "ephemeral-storage": "100Gi"})
    );
    let labels =
        ["team", "kubernetes.io/arch", "eks.amazonaws.com/capacityType", "node.kubernetes.io/instance-type"];
    assert_eq!(labels.map(|key| declared.labels.get(key)), [Some("ml"), Some("arm64"), Some("SPOT"), None]);
    assert_eq!(
        joined(declared.zones.iter().flat_map(|it| it.get("topology.kubernetes.io/zone")), ","),
        "a,b"
    );
    assert_eq!(
        declared.labels.get("cluster-name"),
        None,
        "no node has it, and a new one would be waited for"
    );
    assert_eq!(joined(&declared.taints, ","), "gpu:NoSchedule,ml:NoExecute");
    assert!(declared.advice.ends_with("taint/odd, \"true\", is not value:Effect)"), "{}", declared.advice);
    assert_eq!(group.options.unneeded_time.map(|it| it.as_secs()), Some(60));

    assert_eq!(list(&aws).await.unwrap().usable, [group]);
    assert_eq!(calls.lock().len(), 5, "only the groups are read again");
}

#[tokio::test]
async fn attributes_give_their_minimums_and_a_denied_lookup_leaves_the_group_usable() {
    let (aws, _) = scripted("{groups: [{name: a}, {name: b}]}", |call, _| match call {
        _ if call.contains("LaunchTemplateId=lt-1 LaunchTemplateVersion.1=$Default") => {
            (200, "<R><launchTemplateVersionSet><item><launchTemplateData><imageId>ami-1</imageId></launchTemplateData></item></launchTemplateVersionSet></R>".into())
        }
        _ if call.contains("ImageId.1=ami-1") => (200, "<R><imagesSet><item><architecture>x86_64</architecture></item></imagesSet></R>".into()),
        _ if call.contains("DescribeInstanceTypes") => {
            (403, "<Response><Errors><Error><Code>UnauthorizedOperation</Code><Message>No.</Message></Error></Errors></Response>".into())
        }
        _ => groups(&[
            asg("a", 0, &mixed(&["<InstanceRequirements><VCpuCount><Min>2</Min></VCpuCount><MemoryMiB><Min>4096</Min></MemoryMiB></InstanceRequirements>"])),
            asg("b", 0, &mixed(&["<InstanceType>x</InstanceType>"])),
        ]),
    })
    .await;
    let found = list(&aws).await.unwrap().usable;
    assert_eq!(json!(found[0].declared.capacity), json!({"cpu": "2", "memory": "4Gi"}));
    assert_eq!(found[0].declared.labels.get("kubernetes.io/arch"), Some("amd64"));
    assert!(found[1].declared.advice.ends_with("(ec2:DescribeInstanceTypes: UnauthorizedOperation: No.)"));
}

#[tokio::test]
async fn a_group_that_cannot_be_counted_in_nodes_or_cannot_be_changed_says_so() {
    for (more, problem) in [
        (mixed(&["<WeightedCapacity>2</WeightedCapacity>"]), "is weighted"),
        ("<DesiredCapacityType>vcpu</DesiredCapacityType>".into(), "is weighted"),
        ("<Operator><Principal>ecs.amazonaws.com</Principal></Operator>".into(), "only its operator"),
        ("<Status>Delete in progress</Status>".into(), "Delete in progress"),
    ] {
        let (aws, _) = scripted(ONE, move |_, _| groups(&[asg("a", 0, &more)])).await;
        assert!(list(&aws).await.unwrap().broken[0].problem.contains(problem), "{problem}");
    }
}

#[tokio::test]
async fn only_the_newest_launch_tells_of_a_failure() {
    for (newest, expected) in [("Failed", Some("new")), ("Cancelled", Some("new")), ("PreInService", None)] {
        let (aws, _) = scripted(ONE, move |call, _| {
            let activity = |what, minute, status, words| {
                format!(
                    "<Description>{what} a new EC2 instance</Description><StartTime>2026-01-01T00:0{minute}:00.5Z</StartTime>\
                     <StatusCode>{status}</StatusCode><StatusMessage>{words}</StatusMessage>"
                )
            };
            let all = [activity("Launching", 1, "Failed", "old"), activity("Terminating", 3, "Failed", "other"), activity("Launching", 2, newest, "new")];
            match call.contains("Activities") {
                true => page("DescribeScalingActivities", "Activities", &all, ""),
                false => groups(&[asg("a", 2, &members(&["InService", "Standby", "Terminating:Wait"]))]),
            }
        })
        .await;
        let group = list(&aws).await.unwrap().usable.remove(0);
        assert_eq!((group.instances.len(), group.present().count()), (2, 1));
        assert_eq!(group.failure.as_ref().map(|it| &*it.words), expected);
    }
}

#[tokio::test]
async fn throttling_is_retried_and_a_termination_without_an_answer_is_not() {
    let (aws, calls) = scripted(ONE, |call, earlier| match earlier {
        0 => error(400, "Throttling", "Rate exceeded"),
        _ if call.contains("Terminate") => error(503, "ServiceUnavailable", ""),
        _ => groups(&[asg("a", 2, &members(&["InService", "InService"]))]),
    })
    .await;
    assert_eq!(resize(&aws, (2, 4), &[]).await, Ok(()));
    assert_eq!(
        writes(&calls),
        ["Action=SetDesiredCapacity AutoScalingGroupName=a DesiredCapacity=4 HonorCooldown=false"; 2]
    );
    assert!(
        matches!(resize(&aws, (2, 1), &["i-2"]).await, Err(ResizeError::Transient(words)) if words.contains("ServiceUnavailable"))
    );
    assert_eq!(
        writes(&calls)[2..],
        ["Action=TerminateInstanceInAutoScalingGroup InstanceId=i-2 ShouldDecrementDesiredCapacity=true"; 2]
    );
}

#[tokio::test]
async fn nothing_is_written_to_a_group_that_has_changed_nor_without_a_mandate() {
    let (aws, calls) = scripted(ONE, |_, _| groups(&[asg("a", 3, "")])).await;
    assert_eq!(resize(&aws, (2, 4), &[]).await, Err(ResizeError::Changed));
    let group = NodeGroup { id: "a".into(), target: 3, ..NodeGroup::default() };
    assert!(
        aws.resize(
            &Cluster::new("plimsoll".into()),
            ResizeRequest { group: &group, to: 4, to_remove: &[], may_write: &|| false }
        )
        .await
        .is_err()
    );
    assert_eq!(writes(&calls), [""; 0]);
}

#[tokio::test]
async fn an_error_keeps_its_words_and_loses_its_secrets_and_a_stranger_is_no_empty_list() {
    let complaint = "It does not match.\n\nThe Canonical String for this request should have been\nx-amz-security-token:token";
    for (reply, expected) in [
        (error(403, "SignatureDoesNotMatch", complaint), "SignatureDoesNotMatch: It does not match."),
        (error(400, "Throttling", "Rate exceeded"), "Throttling: Rate exceeded"),
        ((407, "<html>token</html>".into()), "407 Proxy Authentication Required"),
        (
            (200, "<html></html>".into()),
            "the reply cannot be decoded: missing field `DescribeAutoScalingGroupsResult`",
        ),
    ] {
        let (aws, _) = scripted(ONE, move |_, _| reply.clone()).await;
        assert_eq!(
            list(&aws).await.unwrap_err().to_string(),
            format!("autoscaling:DescribeAutoScalingGroups: {expected}")
        );
    }
}

fn suspended(process: &str) -> String {
    format!("<SuspendedProcesses><member><ProcessName>{process}</ProcessName></member></SuspendedProcesses>")
}

fn managed(name: &str) -> String {
    tagged(&[("eks:cluster-name", "prod"), ("eks:nodegroup-name", name)])
}

const TWO_ZONES: &str = "<AvailabilityZones><member>b</member><member>a</member></AvailabilityZones>";

#[tokio::test]
async fn a_suspended_launch_stops_only_growth_and_zone_rebalancing_stops_only_shrinking() {
    for (more, expected) in [
        (suspended("Launch"), [true, false]),
        (TWO_ZONES.into(), [false, true]),
        (suspended("AZRebalance") + TWO_ZONES, [false, false]),
        (managed("a") + TWO_ZONES, [false, false]),
    ] {
        let (aws, _) = scripted(ONE, move |_, _| groups(&[asg("a", 0, &more)])).await;
        let group = list(&aws).await.unwrap().usable.remove(0);
        assert_eq!([group.cannot_grow.is_some(), group.cannot_shrink.is_some()], expected);
    }
}

#[tokio::test]
async fn a_look_up_that_hangs_is_named_and_paused_and_its_groups_are_unknown_rather_than_plain_linux() {
    let (aws, calls) =
        scripted("{tags: [eks:cluster-name=prod]}", |call, _| match call.starts_with("/clusters") {
            true => (0, String::new()),
            false => groups(&Vec::from_iter(
                (0..30).map(|at| asg(&format!("g{at}"), 0, &managed(&format!("g{at}")))),
            )),
        })
        .await;
    for _ in 0..2 {
        let found = list(&aws).await.unwrap().usable;
        assert_eq!(found.len(), 30);
        for declared in found.into_iter().map(|group| group.declared) {
            assert_eq!(declared.unreliable.unwrap(), "eks:DescribeNodegroup: no answer within 5s");
            assert!(declared.is_incomplete && declared.labels.get("kubernetes.io/os").is_none());
        }
    }
    assert_eq!(
        calls.lock().iter().filter(|call| call.starts_with("/clusters")).count(),
        8,
        "one batch hangs"
    );
}

#[tokio::test]
async fn a_first_node_is_estimated_from_its_addresses_cpu_options_and_devices() {
    let (aws, _) = scripted(ONE, |call, _| match call {
        _ if call.contains("DescribeLaunchTemplateVersions") => {
            let data = "<launchTemplateData><cpuOptions><threadsPerCore>1</threadsPerCore></cpuOptions></launchTemplateData>";
            (200, format!("<R><launchTemplateVersionSet><item>{data}</item></launchTemplateVersionSet></R>"))
        }
        _ if call.contains("DescribeInstanceTypes") => {
            let described = "<vCpuInfo><defaultVCpus>4</defaultVCpus><defaultCores>2</defaultCores><defaultThreadsPerCore>2</defaultThreadsPerCore></vCpuInfo>\
                <memoryInfo><sizeInMiB>4000</sizeInMiB></memoryInfo>\
                <networkInfo><maximumNetworkInterfaces>3</maximumNetworkInterfaces><ipv4AddressesPerInterface>6</ipv4AddressesPerInterface></networkInfo>\
                <gpuInfo><gpus><item><manufacturer>NVIDIA</manufacturer><count>0</count><logicalGpuCount>1</logicalGpuCount></item></gpus></gpuInfo>\
                <neuronInfo><neuronDevices><item><count>2</count></item></neuronDevices></neuronInfo>";
            (200, format!("<R><instanceTypeSet><item>{described}</item></instanceTypeSet></R>"))
        }
        _ if call.starts_with("/clusters") => (200, json!({"nodegroup": {}}).to_string()),
        _ => groups(&[asg("a", 0, &(managed("a") + &mixed(&["<InstanceType>x</InstanceType>"])))]),
    })
    .await;
    let declared = list(&aws).await.unwrap().usable.remove(0).declared;
    assert_eq!(
        json!(declared.capacity),
        json!({"cpu": "2", "memory": "4000Mi", "nvidia.com/gpu": "1", "aws.amazon.com/neuron": "2"})
    );
    // 3700Mi is left by the kernel, and the kubelet reserves 355Mi and 11Mi for each of 17 pods.
    assert_eq!(json!(declared.estimated), json!({"pods": "17", "memory": "3158Mi"}));
}

#[tokio::test]
async fn a_tag_that_every_cluster_has_selects_only_the_groups_of_the_nodes_own_cluster() {
    let reply = |_: &str, _| {
        let of =
            |cluster| tagged(&[("k8s.io/cluster-autoscaler/enabled", "true"), ("eks:cluster-name", cluster)]);
        groups(&[
            asg("a", 1, &(of("prod") + &members(&["InService"]))),
            asg("b", 0, &of("prod")),
            asg("c", 0, &of("staging")),
        ])
    };
    let (aws, _) = scripted("{tags: [k8s.io/cluster-autoscaler/enabled]}", reply).await;
    let unclear = list(&aws).await.unwrap();
    assert!(
        unclear.usable.is_empty()
            && unclear.broken[0].problem.contains("add a tag that only this cluster's groups have")
    );

    let (mut cluster, node) = (
        Cluster::new("plimsoll".into()),
        json!({"metadata": {"name": "n"}, "spec": {"providerID": "aws:///z/i-1"}}),
    );
    cluster.apply(Kind::Node, Kind::Node.decode(&node.to_string()).unwrap());
    let found = aws.groups(&cluster).await.unwrap();
    assert_eq!(joined(found.usable.iter().map(|group| &group.id), ","), "a,b");
    assert!(found.broken[0].problem.starts_with("it belongs to the cluster staging"));

    let (aws, _) = scripted("{groups: [{name: a}, {name: b}, {name: c}]}", reply).await;
    assert!(aws.groups(&cluster).await.unwrap().broken[0].problem.contains("narrow nodes.aws.groups"));
}

#[tokio::test]
async fn a_refill_of_the_warm_pool_or_one_zones_failure_is_no_failed_order() {
    let launch = |what: &str, status: &str| {
        let now = jiff::Timestamp::now();
        format!(
            "<Description>Launching a new EC2 instance{what}</Description><StartTime>{now}</StartTime><StatusCode>{status}</StatusCode>"
        )
    };
    for (launches, zones, has_failed) in [
        (vec![launch(" into warm pool: i-1", "Failed")], "", false),
        (vec![launch("", "Failed"), launch(" into warm pool: i-1", "Successful")], "", true),
        (vec![launch("", "Failed")], TWO_ZONES, false),
        (vec![launch("", "Failed"), launch("", "Failed")], TWO_ZONES, true),
    ] {
        let (aws, _) = scripted(ONE, move |call, _| match call.contains("Activities") {
            true => page("DescribeScalingActivities", "Activities", &launches, ""),
            false => groups(&[asg("a", 1, zones)]),
        })
        .await;
        assert_eq!(list(&aws).await.unwrap().usable[0].failure.is_some(), has_failed);
    }
}

#[tokio::test]
async fn an_instance_that_was_protected_after_the_listing_is_not_terminated() {
    let protected = members(&["InService"])
        .replace("</member>", "<ProtectedFromScaleIn>true</ProtectedFromScaleIn></member>");
    let (aws, calls) = scripted(ONE, move |_, _| groups(&[asg("a", 1, &protected)])).await;
    assert!(
        matches!(resize(&aws, (1, 0), &["i-1"]).await, Err(ResizeError::Refused(cause)) if cause.ends_with("protected from scale-in"))
    );
    assert_eq!(writes(&calls), [""; 0]);
}
