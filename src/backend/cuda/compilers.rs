//! Chooses, among the NVRTCs that are installed, the one for a card.

use std::collections::BTreeMap;
use std::fmt;

use super::nvrtc::Nvrtc;
use crate::base::error::{ErrorKind, Result};
use crate::base::lock::Mutex;
use crate::nvidia::libraries::{self, Found};
use crate::nvidia::{driver, exit};

/// What NVRTC is asked to make, for an architecture such as 90.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Target {
    Cubin(u32),
    /// For a card that is newer than NVRTC. The driver compiles it.
    Ptx(u32),
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            // The cubin is for this card alone, so it may use all that the card has, such as `wgmma`.
            Self::Cubin(number @ 90..) => write!(f, "sm_{number}a"),
            Self::Cubin(number) => write!(f, "sm_{number}"),
            Self::Ptx(number) => write!(f, "compute_{number}"),
        }
    }
}

/// How to get an NVRTC that suits the driver and the cards.
pub(crate) fn remedy() -> &'static str {
    driver::suitable_remedy([
        "pip install nvidia-cuda-nvrtc-cu12 (or a CUDA 12 toolkit)",
        "pip install nvidia-cuda-nvrtc (or the CUDA toolkit)",
    ])
}

/// The first NVRTC that knows the card, or else the newest that is older than it. Blocks the first time.
pub(crate) fn for_card(capability: (u32, u32)) -> Result<(&'static Nvrtc, Target)> {
    type Choice = Result<(&'static Nvrtc, Target)>;
    static CHOSEN: Mutex<BTreeMap<(u32, u32), Choice>> = Mutex::new(BTreeMap::new());
    let _call = exit::Call::begin_load()?;
    CHOSEN.lock().entry(capability).or_insert_with(|| choose(capability)).clone()
}

/// Every copy of these major versions.
pub(crate) fn installed(majors: impl Iterator<Item = u32>) -> impl Iterator<Item = Found> {
    majors.flat_map(|major| match cfg!(windows) {
        true => libraries::named(format!("nvrtc64_{major}0_0.dll"), major),
        false => libraries::named(format!("libnvrtc.so.{major}"), major),
    })
}

fn choose((major, minor): (u32, u32)) -> Result<(&'static Nvrtc, Target)> {
    let card = 10 * major + minor;
    // A driver loads the code of its own major version and of older ones.
    let newest = driver::version().map_or(13, |version| version.0);
    let mut others = Vec::new();
    for nvrtc in installed((12..=newest).rev()).filter_map(|found| Nvrtc::open(&found)) {
        if nvrtc.architectures.contains(&card) {
            return Ok((nvrtc, Target::Cubin(card)));
        }
        others.push(nvrtc);
    }
    let below = others.iter().filter_map(|&nvrtc| {
        Some((nvrtc, *nvrtc.architectures.iter().filter(|&&it| it < card).max()?))
    });
    // A driver compiles no PTX that is newer than itself.
    let below = below.filter(|(nvrtc, _)| driver::version().is_none_or(|it| nvrtc.version <= it));
    if let Some((nvrtc, number)) = below.max_by_key(|&(nvrtc, number)| (number, nvrtc.version)) {
        return Ok((nvrtc, Target::Ptx(number)));
    }
    let what = if let Some(Nvrtc { version: (a, b), .. }) = others.first() {
        format!("NVRTC {a}.{b} does not compile for compute capability {major}.{minor}")
    } else if let Some(Found { version, .. }) = installed(newest + 1..=13).next() {
        format!("NVRTC {version} is too new for the driver, which supports CUDA {newest}")
    } else {
        "NVRTC (libnvrtc), which compiles kernels, was not found".to_owned()
    };
    Err(ErrorKind::Unavailable { what, remedy: remedy() }.into())
}
