//! A call that may be slow, which an actor starts in one pass and collects in that pass or a later one.

use std::{future, time::Duration};

use tokio::time::timeout;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

pub struct Background<T>(Option<Call<T>>);

struct Call<T> {
    task: AbortOnDropHandle<T>,
    finished: CancellationToken,
}

impl<T> Default for Background<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T: Send + 'static> Background<T> {
    /// Starts a call and waits briefly for it to finish. Does nothing if an earlier call has not been collected.
    pub async fn start(&mut self, call: impl Future<Output = T> + Send + 'static) {
        if self.0.is_none() {
            let finished = CancellationToken::new();
            let guard = finished.clone().drop_guard();
            let task = tokio::spawn(async move {
                let _cancels_when_dropped = guard;
                call.await
            });
            self.0 = Some(Call { task: AbortOnDropHandle::new(task), finished });
            let _ = timeout(INITIAL_WAIT, self.until_finished()).await;
        }
    }

    /// Never completes if no call has been started.
    pub async fn until_finished(&self) {
        match &self.0 {
            Some(call) => call.finished.cancelled().await,
            None => future::pending().await,
        }
    }

    /// Takes the result, if the call has finished. A panic in the call is resumed here.
    pub async fn collect(&mut self) -> Option<T> {
        let call = self.0.take_if(|call| call.finished.is_cancelled())?;
        match call.task.await {
            Ok(result) => Some(result),
            Err(error) => error.try_into_panic().ok().map(|panic| std::panic::resume_unwind(panic)),
        }
    }
}

const INITIAL_WAIT: Duration = Duration::from_secs(1);
