//! The webhook's certificate, changed while pods are being admitted.

use base64::prelude::*;

use super::*;
use crate::testbed::Authority;

const SECRET: &str = "/api/v1/namespaces/plimsoll/secrets/plimsoll-webhook-tls";
const MUTATING: &str = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/plimsoll";

/// A Secret's data, from an authority of its own, that lasts about so many days.
fn issued(days: i64) -> Value {
    let (authority, end) =
        (Authority::new(), jiff::Timestamp::now() + jiff::SignedDuration::from_hours(24 * days));
    let end = jiff::tz::Offset::UTC.to_datetime(end);
    let mut parameters = rcgen::CertificateParams::new(["plimsoll.plimsoll.svc".into()]).unwrap();
    parameters.not_after = rcgen::date_time_ymd(end.year().into(), end.month() as u8, end.day() as u8);
    let (certificate, key) = authority.sign(parameters);
    let [authority, certificate, key] =
        [authority.pem(), certificate.pem(), key.serialize_pem()].map(|it| BASE64_STANDARD.encode(it));
    json!({"ca.crt": authority, "tls.crt": certificate, "tls.key": key})
}

fn wait_for_life_left(replicas: &[Daemon], days: i64) {
    for daemon in replicas {
        wait_until("the served certificate's life", true, || {
            let left =
                daemon.metric("plimsoll_certificate_expiry") as i64 - jiff::Timestamp::now().as_second();
            (days - 2..=days).contains(&(left / 86_400))
        });
    }
}

#[test]
fn certificates_are_made_once_and_change_under_load_without_a_missed_pod() {
    let bed = Testbed::new();
    let (service, account) = (bed.service(), bed.kubeconfig_of("plimsoll", "plimsoll"));
    let replicas = [(); 2].map(|()| bed.launch_beside(&account, &[])).map(|daemon| service.add(daemon));
    assert_eq!(
        replicas.iter().map(|it| it.logged().matches("serving a certificate").count()).sum::<usize>(),
        2
    );

    no_pod_is_missed(&bed, || {
        // The API server keeps its connections, so these show what a new one would meet.
        let shake_hands = || {
            replicas.iter().for_each(|daemon| {
                let request = "GET / HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n";
                assert_eq!(Daemon::exchange(bed.dial_webhook(daemon), request).map(|it| it.0), Some(404));
            });
        };
        let external = json!({"cert-manager.io/certificate-name": "plimsoll"});
        let short_lived = issued(20);
        bed.api.patch(SECRET, json!({"metadata": {"annotations": external}, "data": short_lived}));
        wait_until("the external certificate", true, || {
            shake_hands();
            replicas.iter().all(|it| it.logged().matches("serving a certificate").count() == 2)
        });
        wait_for_life_left(&replicas, 20);
        assert_eq!(bed.api.get(SECRET)["data"], short_lived, "another's certificate is not renewed");

        bed.api.patch(SECRET, json!({"data": {"tls.key": issued(5)["tls.key"]}}));
        replicas[0].wait_for_log("tls.key is not the key of tls.crt. The present certificate stays in use");

        // As our own, one that is near its end is renewed.
        bed.api.patch(SECRET, json!({"metadata": {"annotations": null}, "data": short_lived}));
        wait_for_life_left(&replicas, 365);
        shake_hands();
    });
    assert!(replicas.iter().all(|it| !it.logged().contains("PRIVATE KEY")));
}

#[test]
fn a_wiped_bundle_and_a_deleted_secret_are_restored() {
    let bed = Testbed::new();
    let daemon = bed.start_daemon();
    let pod = sizeable(&bed);
    let bundles = || {
        bed.api.get(MUTATING)["webhooks"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| it["clientConfig"]["caBundle"].clone())
            .collect::<Vec<_>>()
    };
    let trusted = bundles();
    bed.kubectl(&["replace", "-f", "manifests/webhooks.yaml"]);
    wait_until("the bundles", trusted, bundles);

    bed.connect(&daemon);
    bed.api.delete(SECRET);
    wait_until("a new certificate", 2, || daemon.logged().matches("serving a certificate").count());
    wait_until("a sized pod", true, || is_sized(&bed, &pod));
}
