//! Asks at start-up for everything that will be needed, so that one message lists all that is missing.

use futures_util::future::try_join_all;
use k8s_openapi::api::authorization::v1::{
    ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec,
};
use kube::{Api, Client};

use super::{certificate, election::LEASE_NAME, registration};
use crate::{cluster::Kind, feed::ApiError, model::joined};

#[derive(Debug, thiserror::Error)]
pub enum PermissionError {
    #[error(
        "no permission to {0}. Run `kubectl apply -k manifests` and use its ServiceAccount, \
         or grant this user what manifests/rbac.yaml grants"
    )]
    Missing(String),
    #[error("cannot check permissions: {0}")]
    Check(ApiError),
}

/// Without the core watches the daemon cannot start. Without any other right, only that call fails.
pub async fn check(client: &Client, namespace: &str) -> Result<(), PermissionError> {
    let reads = Kind::CORE.iter().flat_map(|kind| {
        let address = kind.address();
        let scope = kind.is_private().then_some(namespace);
        ["list", "watch"].map(|verb| need(verb, address.group, address.plural, scope, kind.only_name()))
    });
    let secret = need("get", "", "secrets", Some(namespace), Some(certificate::SECRET_NAME));
    let missing = denied(client, reads.chain([secret])).await?;
    if !missing.is_empty() {
        return Err(PermissionError::Missing(missing));
    }

    let webhooks =
        |plural| need("patch", "admissionregistration.k8s.io", plural, None, Some(registration::NAME));
    let others = [
        need("patch", "autoscaling.k8s.io", "verticalpodautoscalers/status", None, None),
        need("update", "autoscaling.k8s.io", "verticalpodautoscalercheckpoints", None, None),
        need("create", "", "pods/eviction", None, None),
        need("patch", "", "pods/resize", None, None),
        need("patch", "", "pods", None, None),
        need("update", "coordination.k8s.io", "leases", Some(namespace), Some(LEASE_NAME)),
        need("create", "", "events", None, None),
        need("watch", "", "events", None, None),
        need("create", "authorization.k8s.io", "subjectaccessreviews", None, None),
        need("list", "metrics.k8s.io", "pods", None, None),
        webhooks("mutatingwebhookconfigurations"),
        webhooks("validatingwebhookconfigurations"),
    ];
    let missing = denied(client, others.into_iter()).await?;
    if !missing.is_empty() {
        tracing::error!("{}", PermissionError::Missing(missing));
    }
    Ok(())
}

fn need(
    verb: &str,
    group: &str,
    resource: &str,
    namespace: Option<&str>,
    name: Option<&str>,
) -> ResourceAttributes {
    let mut parts = resource.split('/').map(Into::into);
    ResourceAttributes {
        verb: Some(verb.into()),
        group: Some(group.into()),
        resource: parts.next(),
        subresource: parts.next(),
        namespace: namespace.map(Into::into),
        name: name.map(Into::into),
        ..Default::default()
    }
}

/// The needs that are not met, in words and grouped by verb; empty if all are.
async fn denied(
    client: &Client,
    needs: impl Iterator<Item = ResourceAttributes>,
) -> Result<String, PermissionError> {
    let reviews = Api::<SelfSubjectAccessReview>::all(client.clone());
    let answers = try_join_all(needs.map(|need| async {
        let spec = SelfSubjectAccessReviewSpec { resource_attributes: Some(need), ..Default::default() };
        reviews.create(&Default::default(), &SelfSubjectAccessReview { spec, ..Default::default() }).await
    }));
    let answers = answers.await.map_err(|error| PermissionError::Check(error.into()))?;
    let refused =
        answers.into_iter().filter(|answer| !answer.status.as_ref().is_some_and(|status| status.allowed));
    let mut refused: Vec<_> = refused.filter_map(|answer| answer.spec.resource_attributes).collect();
    refused.sort_by(|a, b| a.verb.cmp(&b.verb));
    refused.dedup();
    let by_verb = refused.chunk_by(|a, b| a.verb == b.verb).map(|needs| {
        format!(
            "{} {}",
            needs[0].verb.as_deref().unwrap_or_default(),
            joined(needs.iter().map(describe), ", ")
        )
    });
    Ok(joined(by_verb, "; "))
}

fn describe(need: &ResourceAttributes) -> String {
    let parts = [
        ("", &need.resource),
        (".", &need.group),
        ("/", &need.subresource),
        (" ", &need.name),
        (" in ", &need.namespace),
    ];
    let present = parts
        .into_iter()
        .filter_map(|(before, part)| Some((before, part.as_deref().filter(|part| !part.is_empty())?)));
    present.flat_map(<[&str; 2]>::from).collect()
}
