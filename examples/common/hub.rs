//! A model's files, from a folder or from the model hub, whose cache is shared with the hub's other clients.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use hf_hub::progress::{ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFError, HFRepository, HFResult, RepoTypeModel};
use overlane::BoxError;
use tokio::sync::Notify;

use crate::console::Console;

pub enum Source {
    Folder(PathBuf),
    Hub(Hub),
}

impl Source {
    /// `repository` is `owner/name`.
    pub fn hub(repository: &str) -> Result<Self, BoxError> {
        // The client reads the hub's other variables itself.
        let offline = std::env::var("HF_HUB_OFFLINE").unwrap_or_default();
        let is_offline = ["1", "true", "yes", "on"].contains(&&*offline.trim().to_lowercase());
        Ok(Self::Hub(Hub::new(&HFClient::new()?, repository, is_offline)))
    }

    /// An error names the file. Blocks while it parses.
    pub async fn read<T>(
        &self,
        name: &str,
        parse: impl Fn(&Path) -> Result<T, BoxError>,
        console: &mut Console<'_>,
    ) -> Result<T, BoxError> {
        let parsed = match self {
            Self::Folder(folder) => parse(&folder.join(name)),
            Self::Hub(hub) => hub.read(name, parse, console).await,
        };
        parsed.map_err(|error| self.blame(name, error))
    }

    /// Whether the model has a file.
    #[allow(dead_code, reason = "not every example has optional files")]
    pub async fn has(&self, name: &str, console: &mut Console<'_>) -> Result<bool, BoxError> {
        let hub = match self {
            Self::Folder(folder) => return Ok(folder.join(name).exists()),
            Self::Hub(hub) => hub,
        };
        let found = match hub.cached(name).await {
            Err(HFError::LocalEntryNotFound { .. }) if !hub.is_offline => {
                hub.fetch(name, false, console).await
            }
            known => known,
        };
        match found {
            Ok(_) => Ok(true),
            Err(HFError::EntryNotFound { .. } | HFError::LocalEntryNotFound { .. }) => Ok(false),
            Err(error) => Err(self.blame(name, explain(error))),
        }
    }

    fn blame(&self, name: &str, error: BoxError) -> BoxError {
        match self {
            Self::Folder(folder) => format!("{}: {error}", folder.join(name).display()).into(),
            Self::Hub(hub) => format!("{}/{name}: {error}", hub.repository.repo_path()).into(),
        }
    }
}

fn explain(error: HFError) -> BoxError {
    let remedy = match error {
        HFError::AuthRequired { .. } | HFError::Forbidden { .. } => {
            "check its name, and for a gated model accept its terms and set HF_TOKEN"
        }
        _ => "--model also takes a folder",
    };
    format!("{error}; {remedy}").into()
}

pub struct Hub {
    repository: HFRepository<RepoTypeModel>,
    is_offline: bool,
    /// The hub's client would wait for ever for a server that has stopped sending.
    max_silence: Duration,
}

/// Is notified whenever a download moves.
struct Moves(Notify);

impl ProgressHandler for Moves {
    fn on_progress(&self, _: &ProgressEvent) {
        self.0.notify_one();
    }
}

impl Hub {
    fn new(client: &HFClient, repository: &str, is_offline: bool) -> Self {
        let (owner, name) = hf_hub::split_id(repository);
        Self {
            repository: client.model(owner, name),
            is_offline,
            max_silence: Duration::from_secs(300),
        }
    }

    async fn cached(&self, name: &str) -> HFResult<PathBuf> {
        self.repository.download_file().filename(name).local_files_only(true).send().await
    }

    async fn fetch(
        &self,
        name: &str,
        replaces: bool,
        console: &mut Console<'_>,
    ) -> HFResult<PathBuf> {
        console.note(format!("asking the model hub for {name}"));
        let moves = Arc::new(Moves(Notify::new()));
        let download = self.repository.download_file().filename(name).force_download(replaces);
        let silence = async {
            while tokio::time::timeout(self.max_silence, moves.0.notified()).await.is_ok() {}
        };
        tokio::select! {
            path = download.progress(moves.clone()).send() => path,
            () = silence => Err(HFError::Other(format!("the hub sent nothing for {:?}", self.max_silence))),
        }
    }

    /// Fetches the file unless `parse` takes the one in the cache.
    async fn read<T>(
        &self,
        name: &str,
        parse: impl Fn(&Path) -> Result<T, BoxError>,
        console: &mut Console<'_>,
    ) -> Result<T, BoxError> {
        let cached = self.cached(name).await;
        let is_damaged = cached.is_ok();
        match cached.map_err(BoxError::from).and_then(|path| parse(&path)) {
            Ok(parsed) => return Ok(parsed),
            Err(error) if self.is_offline => {
                return Err(format!("{error}; and HF_HUB_OFFLINE is set").into());
            }
            Err(_) => {}
        }
        let path = self.fetch(name, is_damaged, console).await.map_err(explain)?;
        parse(&path).or_else(|error| {
            // The client keeps any reply, a proxy's sign-in page too, and other programs would trust it.
            std::fs::remove_file(path.canonicalize()?)?;
            Err(format!("the hub's reply is not that file: {error}").into())
        })
    }
}

#[cfg(test)]
mod tests {
    use std::io::sink;
    use std::sync::Mutex;

    use axum::extract::Request;
    use axum::http::{Method, StatusCode};
    use tokio::net::TcpListener;

    use super::*;

    fn hub(server: std::net::SocketAddr, cache: &Path, is_offline: bool) -> Hub {
        let client = HFClient::builder().endpoint(format!("http://{server}")).token("t");
        Hub::new(&client.cache_dir(cache).build().unwrap(), "a/b", is_offline)
    }

    async fn number(source: &Source, name: &str) -> Result<u8, String> {
        let parse = |path: &Path| Ok(std::fs::read_to_string(path)?.parse()?);
        let read = source.read(name, parse, &mut Console::new(sink(), sink())).await;
        read.map_err(|error| error.to_string())
    }

    #[tokio::test]
    async fn only_a_reply_that_parses_is_kept() {
        let requests = Arc::new(Mutex::new(0));
        let bodies = Arc::new(Mutex::new(vec!["8", "7", "<html>Sign in</html>"]));
        let counted = requests.clone();
        let reply = async move |request: Request| {
            *counted.lock().unwrap() += 1;
            assert_eq!(request.headers()["authorization"], "Bearer t");
            let (status, body) = match request.uri().path() {
                "/a/b/resolve/main/gated" => (StatusCode::FORBIDDEN, ""),
                "/a/b/resolve/main/absent" => (StatusCode::NOT_FOUND, ""),
                _ if request.method() == Method::HEAD => (StatusCode::OK, "."),
                _ => (StatusCode::OK, bodies.lock().unwrap().pop().unwrap()),
            };
            (status, [("etag", "e".to_owned()), ("x-repo-commit", "c".repeat(40))], body)
        };
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, cache) = (listener.local_addr().unwrap(), tempfile::tempdir().unwrap());
        tokio::spawn(axum::serve(listener, axum::Router::new().fallback(reply)).into_future());
        let [online, offline] = [false, true].map(|it| Source::Hub(hub(address, cache.path(), it)));
        let (kept, quiet) =
            (cache.path().join("models--a--b/blobs/e"), &mut Console::new(sink(), sink()));

        assert!(number(&offline, "n").await.unwrap_err().contains("HF_HUB_OFFLINE is set"));
        assert!(!offline.has("n", quiet).await.unwrap());
        assert_eq!(*requests.lock().unwrap(), 0);
        assert!(number(&online, "n").await.unwrap_err().starts_with("a/b/n: the hub's reply is"));
        assert!(!kept.exists());
        assert_eq!(number(&online, "n").await, Ok(7));
        assert!(!online.has("absent", quiet).await.unwrap());

        *requests.lock().unwrap() = 0;
        assert_eq!([number(&online, "n").await, number(&offline, "n").await], [Ok(7), Ok(7)]);
        assert!(online.has("n", quiet).await.unwrap());
        assert!(!online.has("absent", quiet).await.unwrap());
        assert_eq!(*requests.lock().unwrap(), 0);

        std::fs::write(&kept, "<html>").unwrap();
        assert_eq!(number(&online, "n").await, Ok(8));
        assert!(number(&online, "gated").await.unwrap_err().contains("set HF_TOKEN"));
    }

    #[tokio::test]
    async fn a_silent_hub_is_an_error() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let cache = tempfile::tempdir().unwrap();
        let hub = hub(listener.local_addr().unwrap(), cache.path(), false);
        let hub = Source::Hub(Hub { max_silence: Duration::from_millis(50), ..hub });
        let error = number(&hub, "n").await;
        assert!(error.unwrap_err().contains("the hub sent nothing"));
    }
}
