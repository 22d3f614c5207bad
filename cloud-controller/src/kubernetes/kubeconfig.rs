//! Finds and loads the kubeconfig.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use kube::Config;
use kube::config::{KubeConfigOptions, Kubeconfig, KubeconfigError};

/// For a controller: `--kubeconfig`, else the Pod's service account, else kubectl's files.
pub(super) async fn for_controller(path: Option<&str>) -> Result<Config> {
    match (path, Config::incluster()) {
        (None, Ok(pod)) => Ok(pod),
        _ => for_tool(path, None).await,
    }
}

/// As kubectl does: `--kubeconfig`, else `KUBECONFIG` or `~/.kube/config`, else the Pod's account.
pub(super) async fn for_tool(path: Option<&str>, context: Option<&str>) -> Result<Config> {
    let files = path.map_or_else(default_files, |path| vec![path.into()]);
    if files.is_empty() {
        let missing = "no kubeconfig was found: pass --kubeconfig, set KUBECONFIG or create \
                       ~/.kube/config";
        return Config::incluster().ok().filter(|_| context.is_none()).context(missing);
    }
    load(&files, context).await
}

pub(super) async fn from_file(path: &str) -> Result<Config> {
    load(&[path.into()], None).await
}

/// Like kubectl, it skips those that do not exist.
fn default_files() -> Vec<PathBuf> {
    let mut files: Vec<_> = match std::env::var_os("KUBECONFIG").filter(|list| !list.is_empty()) {
        Some(list) => std::env::split_paths(&list).collect(),
        None => std::env::home_dir().map(|home| home.join(".kube/config")).into_iter().collect(),
    };
    files.retain(|file| file.exists());
    files
}

/// Where the files disagree, the first wins.
async fn load(files: &[PathBuf], context: Option<&str>) -> Result<Config> {
    let mut merged = Kubeconfig::default();
    for file in files {
        let next = Kubeconfig::read_from(file).and_then(|next| merged.merge(next));
        merged = next.map_err(|error| unusable(file, error))?;
    }
    let names: Vec<_> = files.iter().map(|file| file.display().to_string()).collect();
    let names = names.join(" and ");
    let known: Vec<_> = merged.contexts.iter().map(|context| &*context.name).collect();
    if let Some(context) = context.filter(|context| !known.contains(context)) {
        bail!("--context: {context:?} is not in {names}; the contexts are: {}", known.join(", "));
    }
    let options = KubeConfigOptions { context: context.map(str::to_owned), ..Default::default() };
    let config = Config::from_custom_kubeconfig(merged, &options).await;
    config.map_err(|error| unusable(Path::new(&names), error))
}

fn unusable(file: &Path, error: KubeconfigError) -> anyhow::Error {
    match error {
        // The parser's message quotes the file, which holds keys.
        KubeconfigError::Parse(_) => anyhow!("{} is not a kubeconfig", file.display()),
        other => anyhow!("cannot use the kubeconfig {}: {other}", file.display()),
    }
}
