//! The prices of Auto Scaling groups. moto has no price service.

use plimsoll::internals::*;
use serde_json::{Value, json};

use crate::aws::{asg, error, groups, list, mixed, scripted};

fn product(name: &str, price: &str) -> String {
    let dimension = json!({"priceDimensions": {"x.y.z": {"unit": "Hrs", "pricePerUnit": {"USD": price}}}});
    json!({"product": {"attributes": {"instanceType": name}}, "terms": {"OnDemand": {"x.y": dimension}}})
        .to_string()
}

/// The prices of a group of the types `x` and `y` in the zones `a` and `b`, once `is_complete` holds for them.
async fn prices(
    on_demand_percent: u32,
    price_service: fn(&str) -> (u16, String),
    is_complete: fn(&Value) -> bool,
) -> Value {
    let (aws, _) = scripted("{groups: [{name: a}], prices: true}", move |call, _| {
        if call.contains("AmazonEC2") || call.contains("DescribeSpotPriceHistory") {
            price_service(call)
        } else if call.contains("DescribeInstanceTypes") {
            let item = "<item><vCpuInfo><defaultVCpus>2</defaultVCpus></vCpuInfo><memoryInfo><sizeInMiB>8192</sizeInMiB></memoryInfo></item>";
            (200, format!("<R><instanceTypeSet>{item}{item}</instanceTypeSet></R>"))
        } else {
            let share = format!("<InstancesDistribution><OnDemandPercentageAboveBaseCapacity>{on_demand_percent}</OnDemandPercentageAboveBaseCapacity></InstancesDistribution></Mixed");
            let policy = mixed(&["<InstanceType>x</InstanceType>", "<InstanceType>y</InstanceType>"]).replace("</Mixed", &share);
            groups(&[asg("a", 0, &format!("<AvailabilityZones><member>a</member><member>b</member></AvailabilityZones>{policy}"))])
        }
    })
    .await;
    let mut last = Value::Null;
    for _ in 0..1000 {
        let NodeGroups { usable, .. } = list(&aws).await.unwrap();
        last = json!(usable[0].prices.types);
        if is_complete(&last) {
            break;
        }
    }
    last
}

fn working(call: &str) -> (u16, String) {
    let name = if call.contains("\"x\"") || call.contains("InstanceType.1=x") { "x" } else { "y" };
    if call.contains("AmazonEC2") {
        let list = [
            product(name, "0.0000000000"),
            product(name, if name == "x" { "0.1920000000" } else { "0.384" }),
            product("other", "9"),
        ];
        return (200, json!({"PriceList": list}).to_string());
    }
    let records = [("a", "0.07", 2), ("a", "0.5", 1), ("b", "0.08", 1), ("c", "0.9", 1)].map(|(zone, price, day)| {
        format!("<item><instanceType>{name}</instanceType><availabilityZone>{zone}</availabilityZone><spotPrice>{price}</spotPrice><timestamp>2026-01-0{day}T00:00:00.000Z</timestamp></item>")
    });
    (200, format!("<R><spotPriceHistorySet>{}</spotPriceHistorySet></R>", records.concat()))
}

#[tokio::test]
async fn a_type_costs_between_the_least_and_the_most_of_the_groups_markets_and_zones() {
    for (percent, x, y) in
        [(100, [0.192; 2], [0.384; 2]), (0, [0.07, 0.08], [0.07, 0.08]), (50, [0.07, 0.192], [0.07, 0.384])]
    {
        let [x, y] = [x, y].map(|[lowest, highest]| json!({"lowest": lowest, "highest": highest}));
        assert_eq!(prices(percent, working, |it| it["y"].is_object()).await, json!({"x": x, "y": y}));
    }
}

#[tokio::test]
async fn a_price_service_that_refuses_or_hangs_leaves_the_group_usable_and_its_price_unknown() {
    let services: [fn(&str) -> _; 2] = [|_| error(403, "AccessDenied", "no"), |_| (0, String::new())];
    for service in services {
        assert_eq!(prices(50, service, |_| true).await, json!({"x": null, "y": null}));
    }
}
