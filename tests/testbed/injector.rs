//! Minimal stand-ins for third-party mutating webhooks.

use base64::prelude::*;
use http_body_util::{BodyExt, Full};
use hyper::body::Bytes;
use serde_json::{Value, json};

use super::{
    Testbed,
    server::{Server, json_response},
};

impl Testbed {
    /// Gives every pod this init container, as a service mesh would.
    pub fn inject_sidecar(&self, container: Value) {
        self.add_webhook("/spec/initContainers", json!([container]), "Never");
    }

    /// Sets `path` in every new pod. Webhook configurations run in the order of their names, so this patch follows each
    /// call of plimsoll's webhook.
    pub fn patch_every_pod(&self, path: &str, value: Value) {
        self.add_webhook(path, value, "IfNeeded");
    }

    fn add_webhook(&self, path: &str, value: Value, reinvocation: &str) {
        let patch = BASE64_STANDARD.encode(json!([{"op": "add", "path": path, "value": value}]).to_string());
        let authority = &self.control_plane.authority;
        let server = Server::start(
            &self.api.runtime,
            Some(authority.acceptor("127.0.0.1")),
            move |request| {
                let patch = patch.clone();
                async move {
                    let mut review: Value =
                        serde_json::from_slice(&request.into_body().collect().await.unwrap().to_bytes())
                            .unwrap();
                    review["response"] = json!({"uid": review["request"]["uid"], "allowed": true, "patchType": "JSONPatch", "patch": patch});
                    json_response::<Full<Bytes>>(200, review)
                }
            },
        );
        let webhook = json!({
            "name": "inject.example.com", "sideEffects": "None", "admissionReviewVersions": ["v1"], "reinvocationPolicy": reinvocation,
            "clientConfig": {"url": format!("https://127.0.0.1:{}/", server.port), "caBundle": authority.bundle()},
            "rules": [{"operations": ["CREATE"], "apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"]}],
        });
        let configuration = json!({"metadata": {"name": "sidecar-injector"}, "webhooks": [webhook]});
        self.api
            .post("/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations", &configuration)
            .unwrap();
    }
}
