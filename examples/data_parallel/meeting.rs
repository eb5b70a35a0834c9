//! How rank 0 gets NCCL's id to the other ranks.

use std::convert::Infallible;
use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::path::PathBuf;
use std::time::Duration;

use overlane::BoxError;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, lookup_host};
use tokio::time::{sleep, timeout};

use crate::id_file;
use crate::store::Store;

const PAUSE: Duration = Duration::from_millis(20);

#[derive(Clone, Debug, PartialEq)]
pub enum Meeting {
    /// torchrun has the port, and keeps a store there that outlives a restart of the ranks. So each rank
    /// leaves a new random name, and rank 0 stores the id under every name that it finds.
    Store(String, u16),
    /// The port is rank 0's to listen on, and it sends the id to whoever connects.
    Port(String, u16),
    File(PathBuf),
}

impl fmt::Display for Meeting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Store(host, port) | Self::Port(host, port) => write!(f, "{host}:{port}"),
            Self::File(path) => write!(f, "{}, which all ranks must see", path.display()),
        }
    }
}

impl Meeting {
    /// Rank 0 offers the id until `joining` has ended.
    pub async fn offer<T>(
        &self,
        id: &[u8],
        world: usize,
        joining: impl Future<Output = T>,
    ) -> Result<T, BoxError> {
        let offering = async {
            match self {
                Self::Store(host, port) => answer_names(host, *port, id, world).await,
                Self::Port(host, port) => listen(host, *port, id).await,
                Self::File(path) => {
                    id_file::write(path, id)?;
                    std::future::pending().await
                }
            }
        };
        let joined = tokio::select! {
            biased;
            Err(error) = offering => return Err(format!("cannot offer the id at {self}: {error}").into()),
            joined = joining => joined,
        };
        if let Self::File(path) = self {
            _ = std::fs::remove_file(path);
        }
        Ok(joined)
    }

    /// Tries until rank 0 is there, or the time is up.
    pub async fn fetch(&self, rank: usize, limit: Duration) -> Result<Vec<u8>, BoxError> {
        let mut why = String::new();
        let trying = async {
            loop {
                let id = match self {
                    Self::Store(host, port) => leave_name(host, *port, rank).await.map(Some),
                    Self::Port(host, port) => receive(host, *port).await,
                    Self::File(path) => Ok(id_file::read(path, limit)),
                };
                match id {
                    Ok(Some(id)) => return id,
                    Ok(None) => {}
                    Err(error) => why = format!(": {error}"),
                }
                sleep(PAUSE).await;
            }
        };
        let id = timeout(limit, trying).await;
        id.map_err(|_| format!("rank 0 gave no id within {limit:?} at {self}{why}").into())
    }
}

async fn answer_names(host: &str, port: u16, id: &[u8], world: usize) -> io::Result<Infallible> {
    let mut store = Store::new(TcpStream::connect((host, port)).await?).await?;
    loop {
        for rank in 1..world {
            if let Some(name) = store.get(&format!("overlane/name/{rank}")).await? {
                store.set(&format!("overlane/id/{}", name.escape_ascii()), id).await?;
            }
        }
        sleep(PAUSE).await;
    }
}

async fn leave_name(host: &str, port: u16, rank: usize) -> io::Result<Vec<u8>> {
    let mut store = Store::new(TcpStream::connect((host, port)).await?).await?;
    let name = RandomState::new().hash_one(rank).to_string();
    store.set(&format!("overlane/name/{rank}"), name.as_bytes()).await?;
    loop {
        if let Some(id) = store.get(&format!("overlane/id/{name}")).await? {
            return Ok(id);
        }
        sleep(PAUSE).await;
    }
}

async fn listen(host: &str, port: u16, id: &[u8]) -> io::Result<Infallible> {
    // A machine's own name may mean loopback to itself, and another address to the rest.
    let listener = if host == "localhost"
        || host.parse::<std::net::IpAddr>().is_ok_and(|it| it.is_loopback())
    {
        TcpListener::bind((host, port)).await?
    } else if lookup_host((host, port)).await?.any(|it| it.is_ipv4()) {
        TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).await?
    } else {
        TcpListener::bind((Ipv6Addr::UNSPECIFIED, port)).await?
    };
    loop {
        // A rank that misses it connects again.
        _ = listener.accept().await?.0.write_all(id).await;
    }
}

async fn receive(host: &str, port: u16) -> io::Result<Option<Vec<u8>>> {
    let mut id = Vec::new();
    TcpStream::connect((host, port)).await?.take(4096).read_to_end(&mut id).await?;
    Ok(Some(id).filter(|id| !id.is_empty()))
}
