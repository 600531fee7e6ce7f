//! The leader's decisions, joined with the cache for the dashboard's pages. That is done on demand, shared between
//! requests for a short time, and then freed.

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
    actors::{ActorContext, decisions::Decisions},
    report::{Forecast, html::Overview},
};

pub struct View {
    pub forecast: Forecast,
    pub overview: Overview,
}

#[derive(Default)]
pub struct Views(Mutex<Weak<View>>);

impl Views {
    /// Returns `None` until the leader has read its state.
    pub async fn current(&self, context: &ActorContext, decisions: &Decisions) -> Option<Arc<View>> {
        let mut latest = self.0.lock().await;
        if let Some(view) = latest
            .upgrade()
            .filter(|view| Timestamp::now().duration_since(view.forecast.now).unsigned_abs() < MAX_AGE)
        {
            return Some(view);
        }
        let (decided, settings) = (decisions.latest(), context.settings()?);
        let (planner, cluster) = (decided.planner.as_ref()?, context.store.snapshot());
        let mut forecast =
            planner.with(|planner| Forecast::undecided(planner, &cluster, settings, Timestamp::now())).await;
        let began = Instant::now();
        let overview = block_in_place(|| {
            forecast.take_over(&decided);
            Overview::new(&forecast, decided.bills.clone())
        });
        let view = Arc::new(View { forecast, overview });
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
