//! On-demand and spot prices. They are fetched in the background, so a price service that is away delays no listing.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::json;
use tokio::{
    sync::{Mutex, watch},
    task::JoinHandle,
    time::{Instant, timeout},
};

use super::{
    CallError,
    access::Service,
    client::Client,
    endpoints::pricing_region,
    parameters,
    wire::{Page, SpotPrice},
};
use crate::model::{Name, Price, PriceRange};

/// What decides the price of a group's instances.
pub struct Purchase {
    pub types: Vec<String>,
    pub zones: Vec<String>,
    /// Both, if the group mixes on-demand and spot instances.
    pub markets: Vec<Market>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Market {
    OnDemand,
    Spot,
}

#[derive(Default)]
pub struct PriceList {
    known: watch::Sender<Known>,
    fetching: Mutex<Option<JoinHandle<()>>>,
}

#[derive(Default)]
struct Known {
    /// By market and instance type. A price is kept when a later call fails.
    prices: BTreeMap<(Market, String), Fetched>,
    /// By market, its last failure, and when to try again.
    failures: BTreeMap<Market, (CallError, Instant)>,
}

struct Fetched {
    /// An on-demand price has an empty zone.
    by_zone: BTreeMap<String, Price>,
    expiry: Instant,
}

impl PriceList {
    /// Begins to fetch the prices that are missing or old. Only the very first fetch is waited for, and only briefly.
    pub async fn refresh(&self, client: &Arc<Client>, purchases: Vec<&Purchase>) {
        let all = purchases.iter().flat_map(|it| {
            it.markets.iter().flat_map(|market| it.types.iter().map(|name| (*market, name.clone())))
        });
        let (mut due, now): (BTreeSet<_>, _) = (all.collect(), Instant::now());
        self.known.send_modify(|Known { prices, failures }| {
            prices.retain(|key, fetched| due.contains(key) || now < fetched.expiry);
            due.retain(|key| {
                prices.get(key).is_none_or(|it| it.expiry <= now)
                    && failures.get(&key.0).is_none_or(|(_, retry)| *retry <= now)
            });
        });
        let mut fetching = self.fetching.lock().await;
        if !due.is_empty() && fetching.as_ref().is_none_or(JoinHandle::is_finished) {
            let (is_first, task) = (
                fetching.is_none(),
                fetching.insert(tokio::spawn(fetch(client.clone(), due, self.known.clone()))),
            );
            if is_first {
                let _ = timeout(FIRST_WAIT, task).await;
            }
        }
    }

    /// A type has a price only if it has one in each of the group's markets.
    pub fn of(&self, Purchase { types, zones, markets }: &Purchase) -> BTreeMap<Name, Option<PriceRange>> {
        let known = self.known.borrow();
        let in_market = |market: &Market, name: &String| {
            let by_zone = known.prices.get(&(*market, name.clone()))?.by_zone.iter();
            let prices = by_zone.filter(|(zone, _)| zone.is_empty() || zones.contains(zone));
            prices.map(|(_, price)| PriceRange::from(*price)).reduce(PriceRange::widened)
        };
        let of_type = |name| {
            markets
                .iter()
                .map(|market| in_market(market, name))
                .collect::<Option<Vec<_>>>()?
                .into_iter()
                .reduce(PriceRange::widened)
        };
        types.iter().map(|name| ((**name).into(), of_type(name))).collect()
    }

    pub fn warnings(&self) -> Vec<String> {
        let known = self.known.borrow();
        known
            .failures
            .values()
            .map(|(error, _)| {
                format!("prices cannot be read, so earlier or estimated ones are used: {error}")
            })
            .collect()
    }
}

impl Drop for PriceList {
    fn drop(&mut self) {
        self.fetching.get_mut().iter().for_each(JoinHandle::abort);
    }
}

/// The two markets have different services, so one that hangs does not hold up the other.
async fn fetch(client: Arc<Client>, due: BTreeSet<(Market, String)>, known: watch::Sender<Known>) {
    let in_market = async |market: Market, lifetime: Duration| {
        for key @ (_, name) in due.iter().filter(|(other, _)| *other == market) {
            let outcome = if market == Market::Spot {
                spot(&client, name).await
            } else {
                on_demand(&client, name).await
            };
            let (has_failed, now) = (outcome.is_err(), Instant::now());
            known.send_modify(|Known { prices, failures }| match outcome {
                Ok(by_zone) => {
                    _ = (
                        failures.remove(&market),
                        prices.insert(key.clone(), Fetched { by_zone, expiry: now + lifetime }),
                    )
                }
                Err(error) => _ = failures.insert(market, (error, now + PAUSE_AFTER_FAILURE)),
            });
            if has_failed {
                break;
            }
        }
    };
    tokio::join!(in_market(Market::OnDemand, ON_DEMAND_LIFETIME), in_market(Market::Spot, SPOT_LIFETIME));
}

async fn spot(client: &Client, name: &str) -> Result<BTreeMap<String, Price>, CallError> {
    let request = parameters([
        ("InstanceType.1", name),
        ("ProductDescription.1", "Linux/UNIX"),
        ("ProductDescription.2", "Linux/UNIX (Amazon VPC)"),
        ("StartTime", &format!("{:.0}", Timestamp::now())),
    ]);
    let mut records: Vec<SpotPrice> =
        client.read_pages(Service::Ec2, "DescribeSpotPriceHistory", &request, Page::split).await?;
    records.retain(|record| record.instance_type == name && !record.availability_zone.is_empty());
    records.sort_by_key(|record| record.timestamp);
    Ok(records
        .into_iter()
        .filter_map(|record| Some((record.availability_zone, positive(&record.spot_price)?)))
        .collect())
}

async fn on_demand(client: &Client, name: &str) -> Result<BTreeMap<String, Price>, CallError> {
    let region = &*client.access.region;
    pricing_region(region)
        .ok_or_else(|| CallError::refused(format!("AWS has no price service for {region}")))?;
    let filters = [
        ("instanceType", name),
        ("regionCode", region),
        ("operatingSystem", "Linux"),
        ("preInstalledSw", "NA"),
        ("capacitystatus", "Used"),
        ("marketoption", "OnDemand"),
        ("tenancy", if name.contains(".metal") { "Dedicated" } else { "Shared" }),
    ];
    let filters = filters.map(|(field, value)| json!({"Type": "TERM_MATCH", "Field": field, "Value": value}));
    let request = json!({"ServiceCode": "AmazonEC2", "Filters": filters});
    let Products { price_list } = client
        .post_json(Service::Pricing, "GetProducts", "AWSPriceListService.GetProducts", &request)
        .await?;
    let products = price_list.iter().filter_map(|text| serde_json::from_str::<Listed>(text).ok());
    let terms = products
        .filter(|it| it.product.attributes.instance_type == name)
        .flat_map(|it| it.terms.on_demand.into_values());
    let amounts = terms
        .flat_map(|term| term.price_dimensions.into_values())
        .flat_map(|it| it.price_per_unit.into_values());
    Ok(amounts
        .filter_map(|amount| positive(&amount))
        .max()
        .map(|price| (String::new(), price))
        .into_iter()
        .collect())
}

/// AWS lists a price of zero for what is paid for in another way.
fn positive(text: &str) -> Option<Price> {
    text.parse().ok().filter(|price| *price > Price::ZERO)
}

/// Each product is JSON inside a string.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Products {
    price_list: Vec<String>,
}

#[derive(Deserialize)]
struct Listed {
    product: Product,
    terms: Terms,
}

#[derive(Deserialize)]
struct Product {
    attributes: Attributes,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Attributes {
    instance_type: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Terms {
    on_demand: BTreeMap<String, Term>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Term {
    price_dimensions: BTreeMap<String, Dimension>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Dimension {
    /// By currency, of which a region has one.
    price_per_unit: BTreeMap<String, String>,
}

const FIRST_WAIT: Duration = Duration::from_secs(1);
const ON_DEMAND_LIFETIME: Duration = Duration::from_hours(12);
const SPOT_LIFETIME: Duration = Duration::from_mins(15);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_mins(10);
