//! The price of a node, and of a group's next node, from the first source that has one.

use crate::{
    cluster::Cluster,
    config::{PriceSettings, UnitPrices},
    fit::Host,
    model::{Amounts, Name, Node, NodeGroup, NotAPrice, Price, PriceRange, ResourceName},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct NodePrice {
    pub range: PriceRange,
    pub source: PriceSource,
}

/// In the order in which they are asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PriceSource {
    Annotation,
    Settings,
    Provider,
    Estimate,
}

impl NodePrice {
    pub fn of_node(
        settings: &PriceSettings,
        cluster: &Cluster,
        node: &Node,
        group: Option<&NodeGroup>,
    ) -> Self {
        let of_type = || Self::of_type(settings, group, node.labels.get(Node::INSTANCE_TYPE)?);
        (Self::annotated(node.annotations.value(Price::ANNOTATION)))
            .or_else(|| Self::stated(settings, group?))
            .or_else(of_type)
            .or_else(|| Self::of_all_types(settings, group?))
            .unwrap_or_else(|| Self::estimated(settings.estimate, &cluster.capacity_with_devices(node)))
    }

    /// If every member has a price of its own, the next node is likely to get one too. A member's price may be a bargain,
    /// so it replaces the group's price only if that is unknown.
    pub fn of_next_node(settings: &PriceSettings, cluster: &Cluster, group: &NodeGroup, next: &Host) -> Self {
        let members = group.present().filter_map(|instance| cluster.node(instance.node.as_ref()?));
        let of_members =
            Self::widest(members.map(|node| Self::annotated(node.annotations.value(Price::ANNOTATION))));
        Self::stated(settings, group)
            .or_else(|| Self::of_type(settings, Some(group), next.node.labels.get(Node::INSTANCE_TYPE)?))
            .or_else(|| Self::of_all_types(settings, group))
            .map(|price| Self { range: price.range.widened(of_members.unwrap_or(price).range), ..price })
            .or(of_members)
            .unwrap_or_else(|| Self::estimated(settings.estimate, &next.capacity_with_devices()))
    }

    pub fn is_estimate(self) -> bool {
        self.source == PriceSource::Estimate
    }

    fn annotated(text: Option<&Name>) -> Option<Self> {
        Some(Self { range: text?.parse::<Price>().ok()?.into(), source: PriceSource::Annotation })
    }

    fn stated(settings: &PriceSettings, group: &NodeGroup) -> Option<Self> {
        let set =
            || Some(Self { range: (*settings.groups.get(&group.id)?).into(), source: PriceSource::Settings });
        Self::annotated(group.prices.annotated.as_ref()).or_else(set)
    }

    fn of_type(settings: &PriceSettings, group: Option<&NodeGroup>, name: &str) -> Option<Self> {
        Some(match settings.instance_types.get(name) {
            Some(price) => Self { range: (*price).into(), source: PriceSource::Settings },
            None => Self { range: (*group?.prices.types.get(name)?)?, source: PriceSource::Provider },
        })
    }

    fn of_all_types(settings: &PriceSettings, group: &NodeGroup) -> Option<Self> {
        Self::widest(group.prices.types.keys().map(|name| Self::of_type(settings, Some(group), name)))
    }

    /// `None` if any of the prices is unknown, since that one could be the highest.
    fn widest(prices: impl Iterator<Item = Option<Self>>) -> Option<Self> {
        let prices: Vec<_> = prices.collect::<Option<_>>()?;
        prices
            .into_iter()
            .reduce(|a, b| Self { range: a.range.widened(b.range), source: a.source.max(b.source) })
    }

    fn estimated(units: UnitPrices, capacity: &Amounts) -> Self {
        let price: Price = estimate(units, capacity).into_iter().sum();
        Self {
            range: if price > Price::ZERO { price } else { units.core }.into(),
            source: PriceSource::Estimate,
        }
    }
}

impl PriceSource {
    pub fn label(self) -> &'static str {
        match self {
            Self::Annotation => "Annotation",
            Self::Settings => "Settings",
            Self::Provider => "Provider",
            Self::Estimate => "Estimate",
        }
    }
}

/// Cores, GiB and accelerators. A device may be listed again as shares or as its memory, so the smallest count is taken.
pub(super) fn units(amounts: &Amounts) -> [f64; 3] {
    let devices = amounts.iter().filter(|(name, count)| *count > 0 && name.is_accelerator());
    [
        amounts.get(&ResourceName::Cpu).max(0) as f64 / 1000.0,
        amounts.get(&ResourceName::Memory).max(0) as f64 / f64::from(1 << 30),
        devices.map(|(_, count)| count.min(MAX_DEVICES)).min().unwrap_or(0) as f64,
    ]
}

/// The estimated price of each of the [`units`].
pub fn estimate(UnitPrices { core, gibibyte, gpu }: UnitPrices, amounts: &Amounts) -> [Price; 3] {
    let [cores, gibibytes, gpus] = units(amounts);
    [core.times(cores), gibibyte.times(gibibytes), gpu.times(gpus)]
}

/// Each group and node whose annotation is not a price, as `group NAME` or `node NAME`.
pub fn invalid_prices<'a>(
    cluster: &'a Cluster,
    groups: &'a [NodeGroup],
) -> impl Iterator<Item = (String, NotAPrice)> + 'a {
    let groups = groups.iter().map(|group| ("group", &group.id, group.prices.annotated.as_ref()));
    let nodes = cluster.nodes().map(|node| ("node", &node.name, node.annotations.value(Price::ANNOTATION)));
    groups.chain(nodes).filter_map(|(kind, name, text)| {
        text?.parse::<Price>().err().map(|problem| (format!("{kind} {name}"), problem))
    })
}

const MAX_DEVICES: i64 = 16;
