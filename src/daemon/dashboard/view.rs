//! The forecast that the dashboard's pages show. It is computed on demand, shared between requests for a short time,
//! and then freed.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use jiff::Timestamp;
use tokio::{
    sync::Mutex,
    task::block_in_place,
    time::{Instant, sleep},
};

use crate::{
    actors::{ActorContext, updater::Measurements},
    cluster::Kind,
    feed,
    plan::Facts,
    report::{Forecast, html::Row},
};

pub struct View {
    pub forecast: Forecast,
    pub rows: Vec<Row>,
}

#[derive(Default)]
pub struct Views(Mutex<Weak<View>>);

impl Views {
    /// Returns `None` until the cache has synced and valid settings have been read.
    pub async fn current(&self, context: &ActorContext) -> Option<Arc<View>> {
        let mut latest = self.0.lock().await;
        if let Some(view) = latest
            .upgrade()
            .filter(|view| Timestamp::now().duration_since(view.forecast.now).unsigned_abs() < MAX_AGE)
        {
            return Some(view);
        }
        context.store.synced(Kind::CORE).ok()?;
        let (settings, cluster) = (context.settings()?, context.store.snapshot());
        let resizing = tokio::time::timeout(DISCOVERY_TIMEOUT, feed::resize_support(&context.client)).await;
        let resizing = resizing.ok().and_then(Result::ok).unwrap_or_default();
        let mut facts = Facts { resizing, memory_in_use: None, ..Facts::default() };
        let began = Instant::now();
        let decide = |facts: &Facts| {
            block_in_place(|| Forecast::new(&cluster, settings.clone(), facts, Timestamp::now()))
        };
        let mut forecast = decide(&facts);
        if !forecast.missing_facts.is_empty() {
            let mut measurements = Measurements::default();
            let prompt_answer = measurements.read(context, &settings, forecast.missing_facts.usage).await;
            let samples = prompt_answer.or(measurements.late_answer(MEASUREMENT_TIMEOUT).await);
            facts.measure(&samples.unwrap_or_default(), Timestamp::now());
            forecast = decide(&facts);
        }
        let view = Arc::new(View { rows: block_in_place(|| Row::all(&forecast)), forecast });
        *latest = Arc::downgrade(&view);

        // Keeping a view for ten times as long as it took to compute limits the dashboard to about a tenth of a core,
        // however many requests arrive.
        let (kept, keep_for) = (view.clone(), (10 * began.elapsed()).min(MAX_AGE));
        tokio::spawn(async move {
            sleep(keep_for).await;
            block_in_place(|| drop(kept));
        });
        Some(view)
    }
}

const MAX_AGE: Duration = Duration::from_secs(30);
const DISCOVERY_TIMEOUT: Duration = Duration::from_secs(1);
const MEASUREMENT_TIMEOUT: Duration = Duration::from_secs(5);
