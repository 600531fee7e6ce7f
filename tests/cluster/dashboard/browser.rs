//! The pages in Chromium.

use std::{fs, os::unix::fs::MetadataExt, path::Path, process::Command};

use super::*;

/// Returns the page's DOM, and leaves a screenshot under this name.
fn open(bed: &Testbed, name: &str, url: &str) -> String {
    let shot = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("dashboard/{name}.png"));
    fs::create_dir_all(shot.parent().unwrap()).unwrap();
    let _ = fs::remove_file(&shot);
    let mut chromium = Command::new("chromium");
    chromium
        .args(["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"])
        .args(["--disable-background-networking", "--disable-component-update", "--window-size=1280,900"])
        .args(["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"])
        .args((fs::metadata("/proc/self").unwrap().uid() == 0).then_some("--no-sandbox"))
        .arg(format!("--user-data-dir={}", bed.scratch().join(name).display()))
        .args(["--enable-logging=stderr", "--dump-dom", &format!("--screenshot={}", shot.display())]);
    let output = chromium.arg(url).output().expect("chromium");
    let [dom, log] = [output.stdout, output.stderr].map(|it| String::from_utf8_lossy(&it).into_owned());
    assert!(!log.contains("CONSOLE"), "the page breaks its own content policy: {log}");
    assert!(fs::read(shot).unwrap().starts_with(b"\x89PNG"));
    dom
}

/// The pages allow no script and no frame. So copies of them go into frames of each width, which a script measures.
#[test]
#[ignore = "needs chromium on PATH"]
fn with_long_names_and_thousands_of_rows_every_cell_is_on_the_screen_of_a_phone_and_of_a_desktop() {
    let (daemon, bed) = cluster();
    let long = "x".repeat(60);
    bed.add_node(&"n".repeat(63), "8", "32Gi");
    bed.create(&deployment(&long, 2, "10m", "250Mi").using("500m", "60Mi"));
    bed.create(&vpa(&long, "InPlace"));
    bed.create(&deployment(&"y".repeat(60), 1, "40", "1Gi"));
    let names = Vec::from_iter((0..2000).map(|at| format!("{}-{at}", "z".repeat(55))));
    crate::in_parallel(&names, |name| bed.create(&vpa(name, "Off")));

    let style = daemon.get(daemon.dashboard_port, "/style.css").unwrap().1;
    let pages = [
        ("/", "1–100 of 2005"),
        ("/?sort=name&page=21", "2001–2005 of 2005"),
        (&format!("/explain?subject=vpa/default/{long}"), "Changes by plimsoll"),
        ("/explain?subject=node/node-1", "In a drain"),
        ("/pending", "yyyy"),
        ("/nodes", "nnnn"),
        ("/groups", "workers"),
        ("/actions", "xxxx"),
    ];
    let pages = pages.map(|(path, part)| {
        page_with(&daemon, path, part)
            .replace(r#"<link rel="stylesheet" href="style.css">"#, &format!("<style>{style}</style>"))
    });
    for width in [375, 1280, 1920] {
        let frame = |page: &String| {
            let page = page.replace('&', "&amp;").replace('"', "&quot;");
            format!(r#"<iframe width="{width}" height="880" srcdoc="{page}"></iframe>"#)
        };
        let file = bed.scratch().join("frames.html");
        fs::write(
            &file,
            format!(
                "<meta charset=utf-8>{}<script>{MEASURE}</script>",
                pages.iter().map(frame).collect::<String>()
            ),
        )
        .unwrap();
        let dom = open(&bed, &format!("width-{width}"), &format!("file://{}", file.display()));
        let found = dom.split("<title>").nth(1).and_then(|it| it.split("</title>").next());
        assert_eq!(found, Some("8 pages; hidden: ."), "at {width} px");
    }
}

/// Lists the cells and charts that reach past the screen's edge, or that are squeezed to a few letters.
const MEASURE: &str = "onload = () => {
  const pages = [...document.querySelectorAll('iframe')].map(frame => frame.contentDocument).filter(page => page.querySelector('td'));
  const hidden = pages.flatMap(page => [...page.querySelectorAll('td > div, svg, h1, p')].filter(part => {
    const box = part.getBoundingClientRect();
    return box.right > page.documentElement.clientWidth || (part.textContent.length > 20 && box.width < 60);
  }).slice(0, 2).map(part => page.title + ': ' + part.textContent));
  document.title = pages.length + ' pages; hidden: ' + hidden.join(', ') + '.';
};";

#[test]
#[ignore = "needs chromium on PATH"]
fn in_a_browser_the_links_lead_to_charts_and_cluster_text_stays_text() {
    let (daemon, bed) = cluster();
    page_with(&daemon, "/pending", "whale");
    let visit = |name: &str, address: &str| {
        let dom = open(&bed, name, &format!("http://127.0.0.1:{}/{address}", daemon.dashboard_port));
        assert!(!dom.contains("<img") && !dom.contains("<script"), "{dom}");
        dom
    };
    let link = |dom: &str, text: &str| {
        let before = dom.split_once(&format!(">{text}")).unwrap_or_else(|| panic!("no {text} in {dom}")).0;
        before.rsplit_once("href=\"").unwrap().1.split('"').next().unwrap().replace("&amp;", "&")
    };

    let front = visit("workloads", "");
    assert!(front.contains("&lt;img src=x id=injected&gt;"), "{front}");
    assert_eq!(first_workload(&visit("by-risk", &link(&front, "Risk"))), "starved");
    let workload = visit("workload", &link(&front, "default/wasteful"));
    assert_eq!(
        [r#"<rect class="usage""#, r#"<line class="request""#].map(|it| workload.matches(it).count()),
        [2, 2]
    );
    assert!(
        front.contains(r#"<path class="cost" d="M"#)
            && workload.matches(r#"<path class="request" d="M"#).count() == 2
    );
    let pod = visit("running-pod", &link(&workload, "wasteful-"));
    assert!(visit("node", &link(&pod, "node-1")).contains("subject=pod%2Fdefault%2Fwasteful-"));
    assert!(visit("stray", &link(&front, "default/&lt;img")).contains("does not exist"));
    let pending = visit("pending", &link(&front, "Pending pods"));
    assert!(visit("pod", &link(&pending, "default/whale")).contains("Every node group"));
    assert!(visit("groups", &link(&front, "Node groups")).contains("0 to 5"));
    assert!(visit("actions", &link(&front, "Changes")).contains("below the lower bound"));
}
