//! A greedy cover of the DAG by paths, which proves in constant time that some nodes precede others.

use std::cmp::Reverse;

use super::Nodes;

#[derive(Clone, Copy, Default)]
struct Link {
    chain: u32,
    /// From 1.
    position: u32,
}

#[derive(Clone, Default)]
pub(super) struct Chains {
    /// By node.
    links: Vec<Link>,
    /// By chain.
    lengths: Vec<u32>,
}

impl Chains {
    /// Appends `node` to the longest chain that ends in one of its predecessors, or starts a chain.
    pub fn add(&mut self, node: u32, before: &[u32]) {
        let links = before.iter().map(|&earlier| self.links[earlier as usize]);
        let ends = links.filter(|link| link.position == self.lengths[link.chain as usize]);
        let chain = ends.max_by_key(|link| link.position).map(|link| link.chain);
        let chain = chain.unwrap_or_else(|| {
            self.lengths.push(0);
            self.lengths.len() as u32 - 1
        });
        self.lengths[chain as usize] += 1;
        if self.links.len() <= node as usize {
            self.links.resize(node as usize + 1, Link::default());
        }
        self.links[node as usize] = Link { chain, position: self.lengths[chain as usize] };
    }

    /// Keeps only the last node of each chain. Whatever follows those also follows the rest.
    pub fn prune(&self, nodes: &mut Nodes) {
        let link = |node: &u32| self.links[*node as usize];
        nodes.sort_unstable_by_key(|node| (link(node).chain, Reverse(link(node).position)));
        nodes.dedup_by_key(|node| link(node).chain);
    }
}
