//! The value of `backtest --hpa`.

use crate::{
    model::{PerResource, Quantity, Resource, Scaling},
    recommend::hpa::replay::WrittenService,
};

pub fn parse(text: &str) -> Result<WrittenService, String> {
    const KEYS: [&str; 5] = ["min", "max", "target", "cpu", "memory"];
    let fault = |problem: String| format!("{problem}; write it like min=4,max=20,target=70,cpu=1,memory=1Gi");
    let mut values = [None; KEYS.len()];
    for part in text.split(',') {
        let (key, value) = part.split_once('=').unwrap_or((part, ""));
        let at = KEYS.iter().position(|known| *known == key.trim());
        let at = at.ok_or_else(|| fault(format!("the key {key:?} is unknown")))?;
        values[at] = Some(value.trim());
    }
    let count = |at: usize| {
        let count =
            values[at].and_then(|it| it.trim_end_matches('%').parse::<u32>().ok()).filter(|it| *it > 0);
        count.ok_or_else(|| fault(format!("{} must be a whole number, 1 or more", KEYS[at])))
    };
    let request = |at: usize, resource: Resource| {
        let quantity = values[at].and_then(|it| it.parse::<Quantity>().ok()).filter(|it| it.is_positive());
        quantity
            .map(|it| resource.amount(it))
            .ok_or_else(|| fault(format!("{resource} must be a replica's request")))
    };
    let scaling = Scaling { min_replicas: count(0)?, max_replicas: count(1)?, target_percent: count(2)? };
    if scaling.min_replicas > scaling.max_replicas {
        return Err(fault("min is above max".into()));
    }
    let memory = values[4].map_or(Ok(0), |_| request(4, Resource::Memory))?;
    Ok(WrittenService { scaling, requests: PerResource { cpu: request(3, Resource::Cpu)?, memory } })
}
