//! What a source can `#include` besides the user's files: the toolkit's headers, and stand-ins for those of C and
//! C++, which NVRTC lacks.

use std::path::{Path, PathBuf};

use super::headers::Headers;
use crate::kernel::Source;
use crate::nvidia::libraries;

/// Where the source and its headers in memory seem to be. NVRTC looks for a quoted name beside the file that names
/// it, and the working folder is no part of the cache key, so this is a folder that cannot exist.
pub(super) const NOWHERE: &str = "/dev/null/";

const STAND_INS: [(&str, &str, &[&str]); 3] = [
    ("overlane/integers.h", include_str!("standard/integers.h"), &["stdint", "limits"]),
    ("overlane/floats.h", include_str!("standard/floats.h"), &["math", "float"]),
    (
        "overlane/runtime.h",
        include_str!("standard/runtime.h"),
        &["stddef", "stdio", "stdlib", "string", "assert"],
    ),
];
/// Headers of C++ that libcu++ has too, and the names that `std` takes from it. A using-directive for all of
/// `cuda::std` would make `std::sqrt` ambiguous.
const FROM_LIBCUDACXX: [(&str, &str); 5] = [
    ("array", "array get"),
    ("limits", "numeric_limits"),
    ("tuple", "tuple get tie make_tuple"),
    (
        "type_traits",
        "integral_constant bool_constant true_type false_type enable_if enable_if_t conditional \
         conditional_t is_same is_same_v is_integral is_integral_v is_floating_point \
         is_floating_point_v is_arithmetic is_arithmetic_v is_signed is_signed_v is_unsigned \
         is_unsigned_v is_pointer is_pointer_v is_const is_const_v is_convertible is_convertible_v \
         is_base_of is_base_of_v is_trivially_copyable is_trivially_copyable_v make_signed \
         make_signed_t make_unsigned make_unsigned_t remove_const remove_const_t remove_cv \
         remove_cv_t remove_pointer remove_pointer_t remove_reference remove_reference_t decay \
         decay_t common_type common_type_t void_t",
    ),
    (
        "utility",
        "pair make_pair swap declval integer_sequence index_sequence make_integer_sequence \
         make_index_sequence",
    ),
];

/// The names and texts of every header in memory. NVRTC prefers these to files, so a stand-in is left
/// out if the user has a header of its name.
pub(super) fn in_memory(source: &Source, toolkit: &[PathBuf]) -> Vec<(String, String)> {
    let forward = |to: &str| format!("#include \"{to}\"\n");
    let mut all = Vec::new();
    for (name, text) in &source.headers {
        let path = format!("{NOWHERE}{name}");
        all.extend([(name.clone(), forward(&path)), (path, without_mark(text).to_owned())]);
    }
    let of_c = STAND_INS.into_iter().flat_map(|(file, text, stems)| {
        let names = stems.iter().flat_map(|stem| [format!("{stem}.h"), format!("c{stem}")]);
        names.map(move |name| (name, forward(file))).chain([(file.to_owned(), text.to_owned())])
    });
    let has_libcudacxx = toolkit.iter().any(|folder| folder.join("cuda/std").is_dir());
    let of_cpp = FROM_LIBCUDACXX.into_iter().filter(|_| has_libcudacxx).map(|(header, names)| {
        let usings =
            String::from_iter(names.split(' ').map(|it| format!("using ::cuda::std::{it};\n")));
        let text =
            format!("#pragma once\n#include <cuda/std/{header}>\nnamespace std {{\n{usings}}}\n");
        (header.to_owned(), text)
    });
    let is_on_disk = Headers::on_disk(source);
    let is_free = |(name, _): &(String, _)| {
        !is_on_disk(name) && source.headers.iter().all(|own| own.0 != *name)
    };
    all.extend(of_c.chain(of_cpp).filter(is_free));
    all
}

/// NVRTC refuses the byte order mark that editors on Windows put first.
pub(super) fn without_mark(text: &str) -> &str {
    text.strip_prefix('\u{feff}').unwrap_or(text)
}

/// The folders of the toolkit's headers: those that came with this NVRTC, or else the first that are found.
pub(super) fn toolkit(nvrtc: &Path) -> Vec<PathBuf> {
    let folders = libraries::folders();
    let roots =
        nvrtc.ancestors().skip(2).take(2).chain(folders.iter().filter_map(|it| it.parent()));
    // CUDA 12 has a wheel for each part, and each wheel a folder of its own.
    let mut includes = roots
        .filter(|root| root.is_absolute())
        .flat_map(|root| ["include", "cuda_runtime/include"].map(|it| root.join(it)));
    let Some(main) = includes.find(|folder| folder.join("cuda_fp16.h").exists()) else {
        return Vec::new();
    };
    let parts = ["cccl", "../../cuda_cccl/include", "../../cuda_nvcc/include", ""];
    parts.into_iter().filter_map(|part| main.join(part).canonicalize().ok()).collect()
}

/// What to do about the header that a compiler's log says is missing, if it does.
pub(super) fn advice(log: &str, cuda: u32) -> Option<String> {
    let name = log.split_once("open source file \"")?.1.split_once('"')?.0;
    let wheels = match cuda {
        12 => "nvidia-cuda-runtime-cu12 nvidia-cuda-cccl-cu12 nvidia-cuda-nvcc-cu12",
        _ => "nvidia-cuda-runtime nvidia-cuda-cccl nvidia-cuda-crt",
    };
    Some(format!(
        "If `{name}` is NVIDIA's, install the CUDA toolkit or `pip install {wheels}`. If it is yours, \
         give it with `header`, or its folder with `option(\"-I…\")`. Device code has no host library."
    ))
}
