//! Limits the time and the number of the calls that a listing can do without.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use tokio::{
    sync::Mutex,
    time::{Instant, timeout},
};

use super::{CallError, CallErrorKind};

/// Gives each look-up a short deadline. In a private cluster, calls to a service without a VPC endpoint hang.
#[derive(Default)]
pub struct LookUps {
    /// By action, the error of its last unanswered call, and when the action may be tried again.
    paused: Mutex<BTreeMap<&'static str, (CallError, Instant)>>,
}

impl LookUps {
    /// `action` is the name that an IAM policy uses, such as `eks:DescribeNodegroup`.
    pub async fn run<T>(
        &self,
        action: &'static str,
        call: impl Future<Output = Result<T, CallError>>,
    ) -> Result<T, CallError> {
        if let Some((error, _)) =
            self.paused.lock().await.get(action).filter(|(_, end)| Instant::now() < *end)
        {
            return Err(error.clone());
        }
        let result = timeout(DEADLINE, call).await.unwrap_or_else(|_| {
            let message = format!("{action}: no answer within {}s", DEADLINE.as_secs());
            Err(CallError { kind: CallErrorKind::Unanswered, message })
        });
        if let Some(error) = result.as_ref().err().filter(|error| error.kind != CallErrorKind::Refused) {
            self.paused.lock().await.insert(action, (error.clone(), Instant::now() + PAUSE_AFTER_FAILURE));
        }
        result
    }
}

/// Caches the results of calls. Callers that want the same key at the same time share one call.
pub struct ExpiringCache<K, V>(Mutex<BTreeMap<K, Entry<V>>>);

struct Entry<V> {
    last_used: Instant,
    cached: Arc<Mutex<Option<Cached<V>>>>,
}

struct Cached<V> {
    result: Result<V, CallError>,
    expiry: Instant,
}

impl<K, V> Default for ExpiringCache<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Ord + Clone, V: Clone> ExpiringCache<K, V> {
    /// Returns the cached result, or awaits `fetch` if that has expired. If `fetch` fails, the last successful
    /// result is kept.
    pub async fn get(
        &self,
        key: &K,
        fetch: impl Future<Output = Result<V, CallError>>,
    ) -> Result<V, CallError> {
        let shared = {
            let (mut entries, now) = (self.0.lock().await, Instant::now());
            entries.retain(|_, entry| now < entry.last_used + KEEP_UNUSED);
            let entry = entries
                .entry(key.clone())
                .or_insert_with(|| Entry { last_used: now, cached: Arc::default() });
            entry.last_used = now;
            entry.cached.clone()
        };
        let mut cached = shared.lock().await;
        if let Some(fresh) = cached.as_ref().filter(|cached| Instant::now() < cached.expiry) {
            return fresh.result.clone();
        }
        let (result, lifetime) = match fetch.await {
            Ok(answer) => (Ok(answer), TTL),
            Err(error) => {
                (cached.take().and_then(|earlier| earlier.result.ok()).ok_or(error), PAUSE_AFTER_FAILURE)
            }
        };
        cached.insert(Cached { result, expiry: Instant::now() + lifetime }).result.clone()
    }
}

const DEADLINE: Duration = Duration::from_secs(5);
const TTL: Duration = Duration::from_mins(10);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(30);
const KEEP_UNUSED: Duration = Duration::from_hours(1);
