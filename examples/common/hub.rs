//! A model's files, from a folder or from the model hub. The hub's are kept on disk once they have been read
//! without error.

use std::path::{Path, PathBuf};
use std::time::Duration;

use overlane::BoxError;
use ureq::tls::{RootCerts, TlsConfig};

use crate::console::Console;

pub enum Source {
    Folder(PathBuf),
    Hub(Hub),
}

impl Source {
    pub fn hub(repository: &str) -> Result<Self, BoxError> {
        Hub::new(repository, |name| std::env::var(name).ok()).map(Self::Hub)
    }

    /// An error names the file. Blocks.
    pub fn read<T>(
        &self,
        name: &str,
        parse: impl Fn(&Path) -> Result<T, BoxError>,
        console: &mut Console,
    ) -> Result<T, BoxError> {
        match self {
            Self::Hub(hub) => hub.read(name, parse, console),
            Self::Folder(folder) => {
                let path = folder.join(name);
                parse(&path).map_err(|error| format!("{}: {error}", path.display()).into())
            }
        }
    }

    /// Whether the model has a file. The hub is asked once, and a "no" is kept as a file of its own. Blocks.
    #[allow(dead_code, reason = "not every example has optional files")]
    pub fn has(&self, name: &str) -> Result<bool, BoxError> {
        let (Self::Folder(folder) | Self::Hub(Hub { folder, .. })) = self;
        let (is_here, absent) = (folder.join(name).exists(), folder.join(format!("{name}.absent")));
        match self {
            Self::Hub(hub) if !is_here && !hub.is_offline && !absent.exists() => {
                match hub.ask(name, true) {
                    Ok(_) => Ok(true),
                    Err(ureq::Error::StatusCode(404)) => {
                        Ok(std::fs::write(absent, "").map(|()| false)?)
                    }
                    Err(error) => Err(format!("{}/{name}: {error}", hub.url).into()),
                }
            }
            _ => Ok(is_here),
        }
    }
}

pub struct Hub {
    /// That of the repository's files.
    url: String,
    folder: PathBuf,
    token: Option<String>,
    is_offline: bool,
}

impl Hub {
    /// Reads the variables that the hub's own clients read.
    fn new(repository: &str, variable: impl Fn(&str) -> Option<String>) -> Result<Self, BoxError> {
        let variable =
            |name| variable(name).map(|it| it.trim().to_owned()).filter(|it| !it.is_empty());
        let cache = variable("HF_HOME").or_else(|| variable("XDG_CACHE_HOME")).map(PathBuf::from);
        let cache = cache.or_else(|| Some(std::env::home_dir()?.join(".cache")));
        let cache = cache.ok_or("there is no home folder to keep the model in; use --model")?;
        let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        let offline = variable("HF_HUB_OFFLINE").unwrap_or_default().to_lowercase();
        Ok(Self {
            url: format!("{}/{repository}/resolve/main", endpoint.trim_end_matches('/')),
            folder: cache.join("overlane-models").join(repository),
            token: variable("HF_TOKEN"),
            is_offline: ["1", "true", "yes", "on"].contains(&&*offline),
        })
    }

    fn ask(&self, name: &str, is_head: bool) -> Result<ureq::Body, ureq::Error> {
        let url = format!("{}/{name}", self.url);
        let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build();
        let config =
            if is_head { ureq::head(url) } else { ureq::get(url) }.config().tls_config(tls);
        let mut request = config.timeout_global(Some(Duration::from_secs(1800))).build();
        if let Some(token) = &self.token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        Ok(request.call()?.into_body())
    }

    /// Fetches the file unless `parse` takes the one that was kept. Blocks.
    fn read<T>(
        &self,
        name: &str,
        parse: impl Fn(&Path) -> Result<T, BoxError>,
        console: &mut Console,
    ) -> Result<T, BoxError> {
        let (kept, url) = (self.folder.join(name), format!("{}/{name}", self.url));
        match parse(&kept) {
            Ok(parsed) => return Ok(parsed),
            Err(error) if self.is_offline => {
                return Err(
                    format!("{}: {error}; and HF_HUB_OFFLINE is set", kept.display()).into()
                );
            }
            Err(_) => console.note(format!("fetching {url}")),
        }
        let fetch = || -> Result<T, BoxError> {
            let mut reply = self.ask(name, false)?.into_reader();
            std::fs::create_dir_all(&self.folder)?;
            let mut draft = tempfile::NamedTempFile::new_in(&self.folder)?;
            std::io::copy(&mut reply, &mut draft)?;
            let parsed = parse(draft.path())
                .map_err(|error| format!("the reply is not that file: {error}"))?;
            draft.persist(&kept)?;
            Ok(parsed)
        };
        fetch().map_err(|error| format!("{url}: {error}; or name a folder with --model").into())
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write, sink};

    use super::*;

    #[test]
    fn only_a_reply_that_parses_is_kept() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}/", listener.local_addr().unwrap());
        let server = std::thread::spawn(move || {
            ["<html>Sign in</html>", "7", "8"].map(|body| {
                let (stream, mut head) = (listener.accept().unwrap().0, String::new());
                let mut reader = BufReader::new(&stream);
                while reader.read_line(&mut head).unwrap() > 2 {}
                write!(&stream, "HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n{body}").unwrap();
                head
            })
        });
        let home = tempfile::tempdir().unwrap();
        let read = |offline: &str| {
            let home = home.path().to_str().unwrap();
            let all = [
                ("HF_HOME", home),
                ("HF_ENDPOINT", &endpoint),
                ("HF_TOKEN", "t\n"),
                ("HF_HUB_OFFLINE", offline),
            ];
            let hub = Hub::new("a/b", |name| {
                all.iter().find(|it| it.0 == name).map(|it| it.1.to_owned())
            });
            let parse = |path: &Path| Ok(std::fs::read_to_string(path)?.parse::<u8>()?);
            hub.unwrap()
                .read("n", parse, &mut Console::new(sink(), sink()))
                .map_err(|it| it.to_string())
        };
        let kept = home.path().join("overlane-models/a/b/n");
        assert!(read("TRUE").unwrap_err().contains("HF_HUB_OFFLINE is set"));
        assert!(read("0").unwrap_err().contains("the reply is not that file") && !kept.exists());
        assert_eq!([read(""), read(""), read("1")], [Ok(7), Ok(7), Ok(7)]);
        std::fs::write(&kept, "<html>").unwrap();
        assert_eq!(read(""), Ok(8));
        for head in server.join().unwrap() {
            assert!(
                head.starts_with("GET /a/b/resolve/main/n ") && head.contains("Bearer t\r\n"),
                "{head}"
            );
        }
    }
}
