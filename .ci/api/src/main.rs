//! Prints a crate's public items, one a line, from rustdoc's JSON.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let json = std::env::args().nth(1).ok_or("name rustdoc's JSON file")?;
    let builder = public_api::Builder::from_rustdoc_json(json).omit_blanket_impls(true);
    // Losing `Send` or `Sync` is a break. The other automatic traits would only make it long.
    let noise = ["Freeze for", "Unpin for", "UnwindSafe for", "StructuralPartialEq for"];
    let derived = ["::clone(", "::eq(", "::fmt(", "::hash<", "::cmp(", "::partial_cmp(", "::default("];
    for item in builder.build()?.items().map(ToString::to_string) {
        if !noise.iter().chain(&derived).any(|it| item.contains(it)) {
            println!("{}", item.replace("overlane::", ""));
        }
    }
    Ok(())
}
