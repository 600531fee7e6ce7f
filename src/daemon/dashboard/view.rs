//! The forecast behind the pages. It is made on demand, shared for a moment, and then freed.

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
    /// `None` until the cache is full and there are settings.
    pub async fn current(&self, context: &ActorContext) -> Option<Arc<View>> {
        let mut latest = self.0.lock().await;
        if let Some(view) = latest
            .upgrade()
            .filter(|it| Timestamp::now().duration_since(it.forecast.now).unsigned_abs() < OLDEST)
        {
            return Some(view);
        }
        context.store.synced(Kind::CORE).ok()?;
        let (settings, cluster) = (context.settings()?, context.store.snapshot());
        let resizing = tokio::time::timeout(LONGEST_CALL, feed::resize_support(&context.client)).await;
        let resizing = resizing.ok().and_then(Result::ok).unwrap_or_default();
        let mut facts = Facts { resizing, memory_in_use: None, ..Facts::default() };
        let began = Instant::now();
        let decide = |facts: &Facts| {
            block_in_place(|| Forecast::new(&cluster, settings.clone(), facts, Timestamp::now()))
        };
        let mut forecast = decide(&facts);
        if !forecast.checks.is_empty() {
            let mut measurements = Measurements::default();
            let prompt_answer = measurements.read(context, &settings, forecast.checks.usage).await;
            let samples = prompt_answer.or(measurements.late_answer(LONGEST_MEASUREMENT).await);
            facts.measure(&samples.unwrap_or_default(), Timestamp::now());
            forecast = decide(&facts);
        }
        let view = Arc::new(View { rows: block_in_place(|| Row::all(&forecast)), forecast });
        *latest = Arc::downgrade(&view);

        // However often it is asked, making views takes at most a tenth of the time.
        let (kept, life) = (view.clone(), (10 * began.elapsed()).min(OLDEST));
        tokio::spawn(async move {
            sleep(life).await;
            block_in_place(|| drop(kept));
        });
        Some(view)
    }
}

const OLDEST: Duration = Duration::from_secs(30);
const LONGEST_CALL: Duration = Duration::from_secs(1);
const LONGEST_MEASUREMENT: Duration = Duration::from_secs(5);
