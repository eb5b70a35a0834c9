//! A client for the key-value store that torchrun keeps at `MASTER_ADDR` and `MASTER_PORT`, PyTorch's `TCPStore`.
//!
//! A request is one byte and its fields. A text is its length and its bytes, and numbers are little-endian.

use std::io;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

const VALIDATE: u8 = 0;
const SET: u8 = 1;
const GET: u8 = 3;
const CHECK: u8 = 5;
/// The store drops a client that does not start with this.
const MAGIC: u32 = 0x3C85_F7CE;
const MAX_VALUE_BYTES: u64 = 4096;

pub struct Store(TcpStream);

fn text(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u64).to_le_bytes(), bytes].concat()
}

impl Store {
    pub async fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        let mut store = Self(stream);
        store.request(VALIDATE, [&MAGIC.to_le_bytes()]).await.map(|()| store)
    }

    async fn request<const N: usize>(&mut self, kind: u8, fields: [&[u8]; N]) -> io::Result<()> {
        self.0.write_all(&[vec![kind], fields.concat()].concat()).await
    }

    pub async fn set(&mut self, key: &str, value: &[u8]) -> io::Result<()> {
        self.request(SET, [&text(key.as_bytes()), &text(value)]).await
    }

    pub async fn get(&mut self, key: &str) -> io::Result<Option<Vec<u8>>> {
        let key = text(key.as_bytes());
        // This takes a list of keys, and gives 0 if all are set.
        self.request(CHECK, [&1u64.to_le_bytes(), &key]).await?;
        if self.0.read_u8().await? != 0 {
            return Ok(None);
        }
        self.request(GET, [&key]).await?;
        let mut value = match self.0.read_u64_le().await? {
            len @ ..=MAX_VALUE_BYTES => vec![0; len as usize],
            _ => return Err(io::Error::other("what answers there is not torchrun's store")),
        };
        self.0.read_exact(&mut value).await.map(|_| Some(value))
    }
}
