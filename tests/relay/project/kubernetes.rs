//! Applies the manifests to a real Kubernetes control plane. It has no nodes, so pods are created but never run.

use std::collections::BTreeSet;
use std::process::Command;

use serde_json::Value;

use crate::support::server::{Server, openssl};
use crate::support::{CommandOutput, eventually, port, run, until};

/// Each directory of `deploy/kubernetes`, with the workload that runs the relay and its number of pods.
const LAYOUTS: [(&str, &str, usize); 3] = [
    ("sidecar", "statefulset/app", 1),
    ("standalone", "statefulset/hookhold", 1),
    ("postgres", "deployment/hookhold-postgres", 2),
];

struct Cluster {
    controllers: Server,
    _api: Server,
    _etcd: Server,
}

impl Cluster {
    async fn start() -> Self {
        let etcd = Server::reserve();
        let (_peer_port, peer) = port::reserve_port();
        let store = format!("http://{}", etcd.address);
        let args = format!(
            "--listen-client-urls={store} --advertise-client-urls={store} --listen-peer-urls=http://{peer}"
        );
        let etcd = etcd.run("etcd", &args.split(' ').collect::<Vec<_>>()).await;

        let api = Server::reserve();
        openssl(api.dir(), "genrsa -out accounts.key 2048");
        api.write("tokens.csv", "admin-token,admin,1,system:masters\n");
        let args = format!(
            "--etcd-servers={store} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port={} \
             --cert-dir=. --token-auth-file=tokens.csv --endpoint-reconciler-type=none \
             --service-cluster-ip-range=10.0.0.0/24 --service-account-issuer=https://cluster.test \
             --service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key",
            api.address.port()
        );
        let args: Vec<_> = args.split(' ').collect();
        let api = api.run("kube-apiserver", &args).await;

        let controllers = Server::reserve();
        let kubeconfig = serde_json::json!({
            "current-context": "test",
            "contexts": [{ "name": "test", "context": { "cluster": "test", "user": "admin" } }],
            "users": [{ "name": "admin", "user": { "token": "admin-token" } }],
            "clusters": [{ "name": "test", "cluster": {
                "server": format!("https://{}", api.address),
                "certificate-authority": api.dir().join("apiserver.crt"),
            } }],
        });
        controllers.write("kubeconfig", &kubeconfig.to_string());
        until("the API server is ready", async || {
            let mut ready = kubectl_command(&controllers, "get --raw /readyz");
            run(&mut ready).await.code == 0
        })
        .await;
        let args = format!(
            "--kubeconfig=kubeconfig --bind-address=127.0.0.1 --secure-port={} --leader-elect=false \
             --kube-api-qps=1000 --controllers=deployment,replicaset,statefulset,serviceaccount",
            controllers.address.port()
        );
        let args: Vec<_> = args.split(' ').collect();
        Self {
            controllers: controllers.run("kube-controller-manager", &args).await,
            _api: api,
            _etcd: etcd,
        }
    }

    async fn kubectl(&self, args: &str) -> CommandOutput {
        run(&mut kubectl_command(&self.controllers, args)).await
    }

    async fn get(&self, namespace: &str, what: &str) -> Value {
        let args = format!("get --namespace {namespace} --output json {what}");
        self.kubectl(&args).await.ok().parse().unwrap()
    }

    /// The namespace admits only pods that meet the strictest Pod Security Standard.
    async fn create_namespace(&self, name: &str) {
        self.kubectl(&format!("create namespace {name}")).await.ok();
        let label = format!("label namespace {name} pod-security.kubernetes.io/enforce=restricted");
        self.kubectl(&label).await.ok();
    }

    async fn apply(&self, namespace: &str, layout: &str) {
        let args = format!(
            "apply --namespace {namespace} --server-side --validate=strict --warnings-as-errors --kustomize"
        );
        let dir = format!("{}/deploy/kubernetes/{layout}", env!("CARGO_MANIFEST_DIR"));
        let mut command = kubectl_command(&self.controllers, &args);
        run(command.arg(dir)).await.ok();
    }

    /// Waits until every workload has created its pods, and returns them.
    async fn pods(&self, namespace: &str) -> Vec<Value> {
        eventually("every pod has been created", async || {
            let all = self.get(namespace, "deployments,statefulsets,pods").await;
            let (pods, workloads): (Vec<_>, Vec<_>) =
                (all["items"].as_array()?.iter().cloned()).partition(|item| item["kind"] == "Pod");
            let replicas = workloads
                .iter()
                .map(|workload| workload["spec"]["replicas"].as_u64());
            (replicas.sum::<Option<u64>>()? == pods.len() as u64).then_some(pods)
        })
        .await
    }
}

fn kubectl_command(controllers: &Server, args: &str) -> Command {
    let args = format!("--kubeconfig=kubeconfig --cache-dir=cache {args}");
    controllers.command("kubectl", &args.split(' ').collect::<Vec<_>>())
}

/// The pods that have all these labels.
fn select<'a>(pods: &'a [Value], labels: &Value) -> Vec<&'a Value> {
    let labels = labels.as_object().unwrap();
    let has =
        |pod: &Value, (key, value): (&String, &Value)| pod["metadata"]["labels"][key] == *value;
    pods.iter()
        .filter(|pod| labels.iter().all(|label| has(pod, label)))
        .collect::<Vec<_>>()
}

fn owners(pods: &[&Value]) -> BTreeSet<String> {
    let owner = |pod: &&Value| pod["metadata"]["ownerReferences"][0]["uid"].to_string();
    pods.iter().map(owner).collect()
}

#[tokio::test]
#[ignore = "needs etcd, kube-apiserver, kube-controller-manager and kubectl"]
async fn whichever_layout_is_applied_last_gets_all_the_webhooks() {
    let cluster = Cluster::start().await;
    for (old, ..) in LAYOUTS {
        for (new, workload, replicas) in LAYOUTS {
            let namespace = format!("{new}-over-{old}");
            cluster.create_namespace(&namespace).await;
            cluster.apply(&namespace, old).await;
            cluster.apply(&namespace, new).await;

            let pods = cluster.pods(&namespace).await;
            let service = cluster.get(&namespace, "service/hookhold").await;
            let served = select(&pods, &service["spec"]["selector"]);
            assert_eq!(served.len(), replicas, "the Service in {namespace}");
            assert_eq!(owners(&served).len(), 1, "the Service in {namespace}");

            let workload = cluster.get(&namespace, workload).await;
            let selected = select(&pods, &workload["spec"]["selector"]["matchLabels"]);
            assert!(
                served.iter().all(|pod| selected.contains(pod)),
                "{namespace}"
            );
            // The sidecar's workload is the user's app, which the standalone layout also has.
            assert!(new == "sidecar" || selected == served, "{namespace}");
        }
    }
}
