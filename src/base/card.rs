//! The rates of a GPU, from which the planner estimates what ops cost.

/// What a GPU sustains in typical work, which is well below its peak. A plan
/// [takes one](crate::PlanOptions::card) to estimate the ops that were given no cost.
///
/// [`DeviceInfo::card`](crate::devices::DeviceInfo::card) describes a GPU that is present. For
/// another, change the default:
///
/// ```
/// let mut card = overlane::devices::Card::default();
/// card.f64_flops = 1_000_000_000_000;
/// let options = overlane::PlanOptions::new().card(card);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Card {
    /// Bytes a second that a kernel reads and writes in device memory.
    pub memory_bandwidth: u64,
    /// Bytes a second between the device and pinned memory, one way.
    pub link_bandwidth: u64,
    /// Bytes a second in a direct copy between two devices.
    pub peer_bandwidth: u64,
    /// Floating-point operations a second in a library call on `f16` or `bf16`.
    pub half_flops: u64,
    /// The same on `f32`.
    pub f32_flops: u64,
    /// The same on `f64`.
    pub f64_flops: u64,
    /// The bytes of workspace that NVIDIA advises for cuBLAS: 32 MiB from compute capability 9.0 on, and
    /// 4 MiB before. A small call gets less, and so does any call in a plan with a small budget.
    pub blas_workspace: u64,
}

pub(crate) const MIN_BLAS_WORKSPACE: u64 = 4 << 20;
pub(crate) const MAX_BLAS_WORKSPACE: u64 = 32 << 20;

const GIGA: u64 = 1_000_000_000;
const TERA: u64 = 1000 * GIGA;

/// An H200.
impl Default for Card {
    fn default() -> Self {
        Self {
            memory_bandwidth: 2 * TERA,
            link_bandwidth: 45 * GIGA,
            // Assumed, not measured: two thirds of what its NVLink is rated at.
            peer_bandwidth: 300 * GIGA,
            half_flops: 500 * TERA,
            f32_flops: 50 * TERA,
            f64_flops: 50 * TERA,
            blas_workspace: MAX_BLAS_WORKSPACE,
        }
    }
}

/// What the driver tells of a GPU's speed.
#[derive(Clone, Copy)]
pub(crate) struct Attributes {
    pub compute_capability: (u32, u32),
    pub multiprocessors: u32,
    pub clock_khz: u32,
    pub memory_clock_khz: u32,
    pub memory_bus_bits: u32,
    /// How many times slower `f64` arithmetic is than `f32`, without tensor cores.
    pub f64_ratio: u32,
}

impl Card {
    /// Takes the same share of each peak rate that the default does of an H200's. The driver tells
    /// nothing of the links, so they are taken to be those of the card's generation.
    pub(crate) fn estimate(gpu: Attributes) -> Self {
        // Operations in each cycle of a multiprocessor.
        let (half, single) = match gpu.compute_capability {
            (..=6, 0) => (128, 128),
            (..=6, _) => (256, 256),
            (7, _) => (1024, 128),
            (8, 0) => (2048, 128),
            (9, _) => (4096, 256),
            (10, _) => (8192, 256),
            _ => (1024, 256),
        };
        let has_f64_tensor_cores = matches!(gpu.compute_capability, (8 | 9, 0));
        let f64_ratio = if has_f64_tensor_cores { 1 } else { gpu.f64_ratio.max(1) };
        let link_bandwidth = match gpu.compute_capability.0 {
            ..=7 => 11 * GIGA,
            8 => 22 * GIGA,
            _ => 45 * GIGA,
        };
        let has_nvlink = matches!(gpu.compute_capability, (6..=8, 0) | (9 | 10, _));
        let cycles = u64::from(gpu.multiprocessors) * u64::from(gpu.clock_khz) * 1000;
        let memory_peak =
            u64::from(gpu.memory_clock_khz) * 2000 * u64::from(gpu.memory_bus_bits) / 8;
        let percent = |peak: u64, share: u64| (peak / 100 * share).max(GIGA);
        Self {
            memory_bandwidth: percent(memory_peak, 42),
            link_bandwidth,
            peer_bandwidth: if has_nvlink { link_bandwidth * 20 / 3 } else { link_bandwidth },
            half_flops: percent(cycles * half, 47),
            f32_flops: percent(cycles * single, 75),
            f64_flops: percent(cycles * single / u64::from(f64_ratio), 75),
            blas_workspace: match gpu.compute_capability.0 {
                ..=8 => MIN_BLAS_WORKSPACE,
                _ => MAX_BLAS_WORKSPACE,
            },
        }
    }

    /// Each rate's name and value.
    pub(crate) fn rates(&self) -> [(&'static str, u64); 6] {
        [
            ("memory_bandwidth", self.memory_bandwidth),
            ("link_bandwidth", self.link_bandwidth),
            ("peer_bandwidth", self.peer_bandwidth),
            ("half_flops", self.half_flops),
            ("f32_flops", self.f32_flops),
            ("f64_flops", self.f64_flops),
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_h200_is_the_default_and_a_gaming_card_is_slow_in_f64() {
        let h200 = Attributes {
            compute_capability: (9, 0),
            multiprocessors: 132,
            clock_khz: 1_980_000,
            memory_clock_khz: 3_201_000,
            memory_bus_bits: 6016,
            f64_ratio: 2,
        };
        for ((name, ours), (_, default)) in
            Card::estimate(h200).rates().into_iter().zip(Card::default().rates())
        {
            assert!(ours.abs_diff(default) < default / 50, "{name} is {ours}");
        }
        let rtx_4090 = Card::estimate(Attributes {
            compute_capability: (8, 9),
            multiprocessors: 128,
            clock_khz: 2_520_000,
            memory_clock_khz: 10_501_000,
            memory_bus_bits: 384,
            f64_ratio: 64,
        });
        assert_eq!((rtx_4090.f32_flops / TERA, rtx_4090.f64_flops / GIGA), (61, 967));
        assert_eq!(rtx_4090.peer_bandwidth, rtx_4090.link_bandwidth);
    }
}
