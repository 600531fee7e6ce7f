//! Asks the API server which of the pods that look like another autoscaler have an autoscaler's rights.

use std::{collections::BTreeMap, time::Duration};

use futures_util::{StreamExt, stream};
use k8s_openapi::api::authorization::v1::{ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec};
use kube::{Api, Client};
use tokio::time::Instant;

use super::{ApiError, Store};
use crate::model::Key;

/// The last answer about each ServiceAccount.
#[derive(Default)]
pub struct AccountReviews(BTreeMap<Key, AccessReview>);

struct AccessReview {
    is_privileged: bool,
    at: Instant,
}

impl AccountReviews {
    pub const LIFE: Duration = Duration::from_mins(5);

    /// Reviews the accounts without a recent answer, for at most `LONGEST_ROUND`, and stores the result.
    /// After a failure, an account keeps its last answer.
    pub async fn refresh(&mut self, store: &Store, client: &Client) -> Result<(), ApiError> {
        let mut accounts = store.snapshot().upstream_accounts();
        self.0.retain(|account, _| accounts.contains(account));
        accounts.retain(|account| self.0.get(account).is_none_or(|answer| answer.at.elapsed() >= Self::LIFE));
        let mut reviews = stream::iter(accounts)
            .map(async |account| (is_privileged(client, &account).await, account))
            .buffer_unordered(CONCURRENT_REVIEWS);
        let round = async {
            while let Some((answer, account)) = reviews.next().await {
                self.0.insert(account, AccessReview { is_privileged: answer?, at: Instant::now() });
            }
            Ok(())
        };
        let outcome = tokio::time::timeout(LONGEST_ROUND, round).await;
        let privileged = self.0.iter().filter(|(_, answer)| answer.is_privileged);
        store.set_privileged_accounts(privileged.map(|(account, _)| account.clone()).collect());
        outcome.unwrap_or(Err(ApiError::no_answer(LONGEST_ROUND)))
    }
}

/// Whether a ServiceAccount may evict pods, or write VPAs' statuses, in all namespaces.
async fn is_privileged(client: &Client, Key { namespace, name }: &Key) -> Result<bool, ApiError> {
    for (verb, group, resource, subresource) in [
        ("create", "", "pods", "eviction"),
        ("patch", "autoscaling.k8s.io", "verticalpodautoscalers", "status"),
        ("patch", "autoscaling.k8s.io", "verticalpodautoscalers", ""),
    ] {
        let spec = SubjectAccessReviewSpec {
            user: Some(format!("system:serviceaccount:{namespace}:{name}")),
            groups: Some(vec![
                "system:authenticated".into(),
                "system:serviceaccounts".into(),
                format!("system:serviceaccounts:{namespace}"),
            ]),
            resource_attributes: Some(ResourceAttributes {
                verb: Some(verb.into()),
                group: Some(group.into()),
                resource: Some(resource.into()),
                subresource: Some(subresource.into()),
                ..Default::default()
            }),
            ..Default::default()
        };
        let review = SubjectAccessReview { spec, ..Default::default() };
        let answer = Api::all(client.clone()).create(&Default::default(), &review).await?;
        if answer.status.is_some_and(|status| status.allowed) {
            return Ok(true);
        }
    }
    Ok(false)
}

const CONCURRENT_REVIEWS: usize = 8;
const LONGEST_ROUND: Duration = Duration::from_secs(10);
