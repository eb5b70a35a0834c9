//! The graph for one image, and the CPU twins of its kernels.

use overlane::{Buffer, Frame, Graph, Grid, Kernel, Length, Result, Scalar, ops};

/// Three bytes a pixel must stay within a kernel's 32-bit index.
pub const MOST_PIXELS: usize = 1 << 28;

/// The handles that a run is filled and read through.
#[derive(Clone, Copy)]
pub struct Pipeline {
    pixels: Length,
    width: Scalar<u32>,
    rgb: Buffer<u8>,
    pub edges: Buffer<u8>,
    pub histogram: Buffer<u32>,
}

impl Pipeline {
    /// One graph serves every image of up to `most_pixels`.
    pub fn new(most_pixels: usize) -> Result<(Graph, Self)> {
        let kernel = |name| Kernel::cuda(name, include_str!("kernels.cu"));
        let mut graph = Graph::named("images");
        let pixels = graph.length("pixels", most_pixels);
        let width = graph.scalar::<u32>("width", 1..=MOST_PIXELS as u32);
        let rgb = graph.input::<u8>("rgb", pixels * 3);
        let grey = graph.buffer::<u8>("grey", pixels);
        let blurred = graph.buffer::<u8>("blurred", pixels);
        let edges = graph.output::<u8>("edges", pixels);
        let histogram = graph.output::<u32>("histogram", 256);

        let each_pixel = Grid::cover(pixels, 256);
        graph.add(ops::fill(histogram, 0))?;
        // SAFETY: each kernel keeps to `pixels` elements of its images, whatever the width, and to 256 bins.
        unsafe {
            graph.launch(
                &kernel("grey").twin(to_grey),
                each_pixel,
                (rgb.read(), grey.write(), pixels),
            )?;
            graph.launch(
                &kernel("blur").twin(blur),
                each_pixel,
                (grey.read(), blurred.write(), pixels, width),
            )?;
            graph.launch(
                &kernel("edges").twin(find_edges),
                each_pixel,
                (blurred.read(), edges.write(), pixels, width),
            )?;
            graph.launch(
                &kernel("histogram").twin(count),
                Grid::new(256, 256),
                (blurred.read(), histogram.update(), pixels),
            )?;
        }
        Ok((graph, Self { pixels, width, rgb, edges, histogram }))
    }

    pub fn fill(&self, frame: &mut Frame, image: &image::RgbImage) -> Result<()> {
        frame.set_len(self.pixels, image.len() / 3)?;
        frame.set(self.width, image.width())?;
        frame[self.rgb].copy_from_slice(image);
        Ok(())
    }
}

pub fn luma(pixel: [u8; 3]) -> u8 {
    let [red, green, blue] = pixel.map(u32::from);
    ((77 * red + 150 * green + 29 * blue + 128) >> 8) as u8
}

fn to_grey(rgb: &[u8], out: &mut [u8], _pixels: usize) {
    for (out, &pixel) in out.iter_mut().zip(rgb.as_chunks().0) {
        *out = luma(pixel);
    }
}

/// Sets each pixel from the `N` × `N` pixels around it, with the image's border repeated outwards.
fn filter<const N: usize>(
    image: &[u8],
    out: &mut [u8],
    width: usize,
    rule: impl Fn([[i32; N]; N]) -> i32,
) {
    let around = |centre: usize, len: usize| {
        std::array::from_fn(|d| (centre + d).saturating_sub(N / 2).min(len - 1))
    };
    for (y, out) in out.chunks_mut(width).enumerate() {
        let rows: [&[u8]; N] = around(y, image.len() / width).map(|y| &image[y * width..][..width]);
        for (x, out) in out.iter_mut().enumerate() {
            let columns: [usize; N] = around(x, width);
            // Nested calls of `map` are not always inlined, and then take twice as long.
            let mut window = [[0; N]; N];
            for (levels, row) in window.iter_mut().zip(&rows) {
                for (level, &column) in levels.iter_mut().zip(&columns) {
                    *level = row[column].into();
                }
            }
            *out = rule(window) as u8;
        }
    }
}

fn blur(image: &[u8], out: &mut [u8], _pixels: usize, width: u32) {
    let weigh = |[a, b, c, d, e]: [i32; 5]| a + 4 * b + 6 * c + 4 * d + e;
    filter(image, out, width as usize, |window| (weigh(window.map(weigh)) + 128) >> 8);
}

fn find_edges(image: &[u8], out: &mut [u8], _pixels: usize, width: u32) {
    let (smooth, slope) = (|[a, b, c]: [i32; 3]| a + 2 * b + c, |[a, _, c]: [i32; 3]| c - a);
    filter(image, out, width as usize, |window| {
        (smooth(window.map(slope)).abs() + slope(window.map(smooth)).abs()).min(255)
    });
}

fn count(image: &[u8], bins: &mut [u32], _pixels: usize) {
    image.iter().for_each(|&level| bins[usize::from(level)] += 1);
}
