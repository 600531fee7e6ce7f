//! A client for the API server that sends and returns untyped JSON.

use std::{path::Path, pin::pin, time::Duration};

use futures_util::{AsyncBufReadExt, StreamExt};
use hyper::Request;
use kube::{Client, Config, config::Kubeconfig};
use serde_json::{Value, json};
use tokio::runtime::Handle;

use super::{items, text, wait_for};

#[derive(Clone)]
pub struct Api {
    pub client: Client,
    pub runtime: Handle,
}

/// A failed request. `code` is the HTTP status, or 0 if there was no answer.
#[derive(Debug)]
pub struct Refusal {
    pub code: u16,
    pub message: String,
}

impl Api {
    pub fn new(kubeconfig: &Path, runtime: &Handle) -> Self {
        let client = runtime.block_on(async {
            let file = Kubeconfig::read_from(kubeconfig).unwrap();
            let mut config = Config::from_custom_kubeconfig(file, &Default::default()).await.unwrap();
            (config.default_retry, config.proxy_url) = (false, None);
            Client::try_from(config).unwrap()
        });
        Self { client, runtime: runtime.clone() }
    }

    /// A client for any other JSON server on loopback, without TLS or credentials.
    pub(super) fn plain(port: u16, runtime: &Handle) -> Self {
        let mut config = Config::new(format!("http://127.0.0.1:{port}").parse().unwrap());
        (config.root_cert, config.default_retry) = (Some(Vec::new()), false);
        Self {
            client: runtime.block_on(async { Client::try_from(config).unwrap() }),
            runtime: runtime.clone(),
        }
    }

    pub fn get(&self, path: &str) -> Value {
        self.try_get(path).unwrap_or_else(|refusal| panic!("GET {path}: {refusal:?}"))
    }

    pub fn try_get(&self, path: &str) -> Result<Value, Refusal> {
        self.runtime.block_on(self.call("GET", path, &Value::Null))
    }

    pub fn list(&self, path: &str) -> Vec<Value> {
        items(&self.get(path)["items"]).to_vec()
    }

    pub fn post(&self, path: &str, body: &Value) -> Result<Value, Refusal> {
        self.runtime.block_on(self.call("POST", path, body))
    }

    /// Sends a JSON merge patch, and panics if it fails.
    pub fn patch(&self, path: &str, patch: Value) -> Value {
        self.try_patch(path, patch).unwrap_or_else(|refusal| panic!("PATCH {path}: {refusal:?}"))
    }

    pub fn try_patch(&self, path: &str, patch: Value) -> Result<Value, Refusal> {
        self.runtime.block_on(self.call("PATCH", path, &patch))
    }

    pub fn delete(&self, path: &str) {
        self.try_delete(path).unwrap();
    }

    pub fn try_delete(&self, path: &str) -> Result<Value, Refusal> {
        self.runtime.block_on(self.call("DELETE", path, &Value::Null))
    }

    /// Installs a CRD that accepts any fields. With `scales`, the CRD has the `scale` subresource.
    pub(super) fn define(&self, api_version: &str, kind: &str, scales: bool) {
        let ((group, version), plural) =
            (api_version.split_once('/').unwrap(), format!("{}s", kind.to_lowercase()));
        let scale = json!({
            "specReplicasPath": ".spec.replicas", "statusReplicasPath": ".status.replicas", "labelSelectorPath": ".status.selector",
        });
        let replicas = json!([{"name": "Replicas", "type": "integer", "jsonPath": ".spec.replicas"}]);
        let definition = json!({
            "metadata": {"name": format!("{plural}.{group}")},
            "spec": {
                "group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural},
                "versions": [{
                    "name": version, "served": true, "storage": true,
                    "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}},
                    "subresources": {"status": {}, "scale": scales.then_some(scale)},
                    "additionalPrinterColumns": scales.then_some(replicas),
                }],
            },
        });
        self.post("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", &definition).unwrap();
        wait_for(kind, || self.try_get(&format!("/apis/{api_version}/{plural}")));
    }

    pub fn add_namespace(&self, name: &str) {
        self.post("/api/v1/namespaces", &json!({"metadata": {"name": name}})).unwrap();
        self.wait_for_service_account(name);
    }

    /// The API server refuses pods until their namespace has its default ServiceAccount.
    pub(super) fn wait_for_service_account(&self, namespace: &str) {
        let path = format!("/api/v1/namespaces/{namespace}/serviceaccounts/default");
        wait_for("the default ServiceAccount", || self.try_get(&path));
    }

    pub async fn call(&self, method: &str, path: &str, body: &Value) -> Result<Value, Refusal> {
        let content_type =
            if method == "PATCH" { "application/merge-patch+json" } else { "application/json" };
        let body = if body.is_null() { Vec::new() } else { body.to_string().into_bytes() };
        let request =
            Request::builder().method(method).uri(path).header("content-type", content_type).body(body);
        match tokio::time::timeout(Duration::from_secs(60), self.client.request_text(request.unwrap())).await
        {
            Ok(Ok(reply)) => Ok(serde_json::from_str(&reply).unwrap_or(Value::String(reply))),
            Ok(Err(kube::Error::Api(status))) => Err(Refusal { code: status.code, message: status.message }),
            failed => Err(Refusal { code: 0, message: format!("{failed:?}") }),
        }
    }

    /// Watches a collection in the background. `observe` gets each version of each object, and
    /// whether the object was deleted.
    pub fn follow(&self, collection: &str, mut observe: impl FnMut(Value, bool) + Send + 'static) {
        let (client, collection, mut version) = (self.client.clone(), collection.to_owned(), "0".to_owned());
        self.runtime.spawn(async move {
            loop {
                let path = format!("{collection}?watch=1&resourceVersion={version}");
                if let Ok(stream) = client.request_stream(Request::get(&path).body(Vec::new()).unwrap()).await
                {
                    let mut lines = pin!(stream.lines());
                    while let Some(Ok(line)) = lines.next().await {
                        let Ok(mut event) = serde_json::from_str::<Value>(&line) else { break };
                        // An error event has no resource version, so the next watch starts over from "0".
                        version =
                            event["object"]["metadata"]["resourceVersion"].as_str().unwrap_or("0").into();
                        match text(&event["type"]) {
                            "ADDED" | "MODIFIED" => observe(event["object"].take(), false),
                            "DELETED" => observe(event["object"].take(), true),
                            _ => {}
                        }
                    }
                }
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        });
    }
}
