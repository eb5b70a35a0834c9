//! Small measured timelines, written by hand.

use overlane::Profile;
use serde_json::{Value, json};

/// One run of one program, in the saved form.
pub struct Sketch(pub Value);

impl Sketch {
    pub fn new() -> Self {
        Self(json!({
            "format": "overlane-profile", "version": 1, "device": "sketch",
            "programs": [{"graph": "g", "arena_bytes": 0, "ops": [], "segments": [[]], "buffers": []}],
            "runs": [{"program": 0, "mode": "streams", "arena": 0, "ops": []}],
        }))
    }

    pub fn set(mut self, pointer: &str, value: Value) -> Self {
        let (parent, key) = pointer.rsplit_once('/').unwrap();
        match self.0.pointer_mut(parent).unwrap() {
            Value::Array(list) if key == "-" => list.push(value),
            Value::Array(list) => list[key.parse::<usize>().unwrap()] = value,
            object => object[key] = value,
        }
        self
    }

    fn ops(&self) -> &[Value] {
        self.0["programs"][0]["ops"].as_array().unwrap()
    }

    /// Sets a field of the op that was added last.
    pub fn with(self, field: &str, value: impl Into<Value>) -> Self {
        let last = self.ops().len() - 1;
        self.set(&format!("/programs/0/ops/{last}/{field}"), value.into())
    }

    /// Adds an op, which follows the last one on its lane.
    pub fn op(self, name: &str, kind: &str, lane: u32, start: f64, end: f64) -> Self {
        let ahead = self.ops().iter().rposition(|op| op["lane"] == lane);
        let waits = Vec::from_iter(ahead.map(|ahead| json!([ahead, "busy_lane"])));
        let op = json!({"name": name, "kind": kind, "lane": lane, "segment": 0, "waits": waits});
        self.set("/programs/0/ops/-", op).set("/runs/0/ops/-", json!([start, end]))
    }

    /// Makes the last op wait for the one named.
    pub fn waits(self, name: &str, cause: &str) -> Self {
        let other = self.ops().iter().position(|op| op["name"] == name).unwrap();
        self.with("waits/-", json!([other, cause]))
    }

    pub fn after(self, name: &str) -> Self {
        self.waits(name, "dependency")
    }

    pub fn host(self, called: f64, submitted: &[(f64, f64)], seen: f64) -> Self {
        self.set("/runs/0/host", json!({"called": called, "submitted": submitted, "seen": seen}))
    }

    pub fn load(&self) -> overlane::Result<Profile> {
        Profile::from_json(&self.0.to_string())
    }
}
