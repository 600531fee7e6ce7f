//! Checks the daemon's RBAC permissions at start-up, so that one message lists all the missing permissions.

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

/// Fails if the daemon may not watch the core kinds or read its certificate's Secret. Any other missing permission is
/// only logged, because it breaks only the calls that need it.
pub async fn check(client: &Client, namespace: &str) -> Result<(), PermissionError> {
    let reads = Kind::CORE.iter().flat_map(|kind| {
        let address = kind.address();
        let scope = kind.is_own_namespace_only().then_some(namespace);
        ["list", "watch"].map(|verb| permission(verb, address.group, address.plural, scope, kind.only_name()))
    });
    let secret = permission("get", "", "secrets", Some(namespace), Some(certificate::SECRET_NAME));
    let missing = denied(client, reads.chain([secret])).await?;
    if !missing.is_empty() {
        return Err(PermissionError::Missing(missing));
    }

    let webhooks =
        |plural| permission("patch", "admissionregistration.k8s.io", plural, None, Some(registration::NAME));
    let others = [
        permission("patch", "autoscaling.k8s.io", "verticalpodautoscalers/status", None, None),
        permission("create", "autoscaling.k8s.io", "verticalpodautoscalers", None, None),
        permission("update", "autoscaling.k8s.io", "verticalpodautoscalercheckpoints", None, None),
        permission("create", "", "pods/eviction", None, None),
        permission("patch", "", "pods/resize", None, None),
        permission("patch", "", "pods", None, None),
        permission("update", "coordination.k8s.io", "leases", Some(namespace), Some(LEASE_NAME)),
        permission("create", "", "events", None, None),
        permission("watch", "", "events", None, None),
        permission("create", "authorization.k8s.io", "subjectaccessreviews", None, None),
        permission("list", "metrics.k8s.io", "pods", None, None),
        webhooks("mutatingwebhookconfigurations"),
        webhooks("validatingwebhookconfigurations"),
    ];
    let missing = denied(client, others.into_iter()).await?;
    if !missing.is_empty() {
        tracing::error!("{}", PermissionError::Missing(missing));
    }
    Ok(())
}

fn permission(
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

/// Describes the permissions that are denied, grouped by verb. Returns an empty string if all are granted.
async fn denied(
    client: &Client,
    permissions: impl Iterator<Item = ResourceAttributes>,
) -> Result<String, PermissionError> {
    let reviews = Api::<SelfSubjectAccessReview>::all(client.clone());
    let answers = try_join_all(permissions.map(|permission| async {
        let spec =
            SelfSubjectAccessReviewSpec { resource_attributes: Some(permission), ..Default::default() };
        reviews.create(&Default::default(), &SelfSubjectAccessReview { spec, ..Default::default() }).await
    }));
    let answers = answers.await.map_err(|error| PermissionError::Check(error.into()))?;
    let refused =
        answers.into_iter().filter(|answer| !answer.status.as_ref().is_some_and(|status| status.allowed));
    let mut refused: Vec<_> = refused.filter_map(|answer| answer.spec.resource_attributes).collect();
    refused.sort_by(|a, b| a.verb.cmp(&b.verb));
    refused.dedup();
    let by_verb = refused.chunk_by(|a, b| a.verb == b.verb).map(|permissions| {
        format!(
            "{} {}",
            permissions[0].verb.as_deref().unwrap_or_default(),
            joined(permissions.iter().map(describe), ", ")
        )
    });
    Ok(joined(by_verb, "; "))
}

fn describe(permission: &ResourceAttributes) -> String {
    let parts = [
        ("", &permission.resource),
        (".", &permission.group),
        ("/", &permission.subresource),
        (" ", &permission.name),
        (" in ", &permission.namespace),
    ];
    let present = parts
        .into_iter()
        .filter_map(|(before, part)| Some((before, part.as_deref().filter(|part| !part.is_empty())?)));
    present.flat_map(<[&str; 2]>::from).collect()
}
