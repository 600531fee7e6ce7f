//! Asks the API server whether the pods that look like another autoscaler also have an autoscaler's permissions.

use std::{collections::BTreeMap, time::Duration};

use futures_util::{StreamExt, stream};
use k8s_openapi::api::authorization::v1::{ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec};
use kube::{Api, Client};
use tokio::time::Instant;

use super::{ApiError, Store};
use crate::model::Key;

/// The latest SubjectAccessReview result for each ServiceAccount of such a pod.
#[derive(Default)]
pub struct AccountReviews(BTreeMap<Key, AccessReview>);

struct AccessReview {
    is_privileged: bool,
    at: Instant,
}

impl AccountReviews {
    /// How long a result is used before its account is reviewed again.
    pub const TTL: Duration = Duration::from_mins(5);

    /// Reviews the accounts that have no recent result, for at most `REFRESH_TIMEOUT`, and updates the store. An
    /// account whose review fails keeps its previous result.
    pub async fn refresh(&mut self, store: &Store, client: &Client) -> Result<(), ApiError> {
        let mut accounts = store.snapshot().upstream_accounts();
        self.0.retain(|account, _| accounts.contains(account));
        accounts.retain(|account| self.0.get(account).is_none_or(|review| review.at.elapsed() >= Self::TTL));
        let mut reviews = stream::iter(accounts)
            .map(async |account| (is_privileged(client, &account).await, account))
            .buffer_unordered(CONCURRENT_REVIEWS);
        let round = async {
            while let Some((allowed, account)) = reviews.next().await {
                self.0.insert(account, AccessReview { is_privileged: allowed?, at: Instant::now() });
            }
            Ok(())
        };
        let outcome = tokio::time::timeout(REFRESH_TIMEOUT, round).await;
        let privileged = self.0.iter().filter(|(_, review)| review.is_privileged);
        store.set_privileged_accounts(privileged.map(|(account, _)| account.clone()).collect());
        outcome.unwrap_or(Err(ApiError::no_answer(REFRESH_TIMEOUT)))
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
const REFRESH_TIMEOUT: Duration = Duration::from_secs(10);
