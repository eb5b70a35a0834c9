//! The arguments that an op is given.

use super::access::Access;
use super::composite::{Struct, TensorMap};
use super::extent::Extent;
use super::formula::Formula;
use super::handle::Key;
use super::parameter::{Length, Scalar};
use crate::base::element::{Element, ElementType, Number};
use crate::kernel::{Plain, Value};

/// One argument of a kernel or a host task: an [`Access`], a number, a [`Plain`] struct, a
/// [`Scalar`], a [`Length`] or an [`Extent`]. A kernel can also take a [`Struct`] or a
/// [`TensorMap`].
///
/// A `usize`, a `Length` and an `Extent` fit a parameter of 4 or 8 bytes. Everything else must
/// have the parameter's exact size.
#[derive(Clone, Debug)]
pub struct Arg(pub(crate) Given);

/// An argument before its op exists. The op moves each access into its list of accesses.
#[derive(Clone, Debug)]
pub(crate) enum Given {
    Access(Access),
    Other(Operand),
    Unpassed(Access),
    /// An access or a tensor map.
    Early(Box<Given>),
    Struct(Struct),
    TensorMap(Box<TensorMap>),
    /// A count of 4 bytes.
    Int(Formula),
}

/// An argument as an op stores it.
#[derive(Clone, Debug)]
pub(crate) enum Operand {
    /// An index into the op's accesses.
    Access(usize),
    Value(Value),
    Scalar(Key, &'static ElementType),
    Count(Formula),
}

impl From<Access> for Arg {
    fn from(access: Access) -> Self {
        Self(Given::Access(access))
    }
}

impl<T: Number> From<T> for Arg {
    fn from(value: T) -> Self {
        Plain(value).into()
    }
}

impl<T: Element> From<Plain<T>> for Arg {
    fn from(value: Plain<T>) -> Self {
        Self(Given::Other(Operand::Value(Value::of(value.0))))
    }
}

impl<T> From<Scalar<T>> for Arg {
    fn from(scalar: Scalar<T>) -> Self {
        Self(Given::Other(Operand::Scalar(scalar.key, scalar.element_type)))
    }
}

macro_rules! counts {
    ($($type:ty),*) => {$(
        impl From<$type> for Arg {
            fn from(count: $type) -> Self {
                Self(Given::Other(Operand::Count(Extent::from(count).formula())))
            }
        }
    )*};
}

counts!(usize, Length, Extent);

/// A list of arguments: a tuple of up to 16, an array or a `Vec`. Sealed.
pub trait ArgList<A = Arg>: sealed::ArgList<A> {}

impl<A, T: sealed::ArgList<A>> ArgList<A> for T {}

mod sealed {
    pub trait ArgList<A> {
        fn count(&self) -> usize;
        fn each(self, visit: impl FnMut(A));
    }
}

impl<A, T: Into<A>> sealed::ArgList<A> for Vec<T> {
    fn count(&self) -> usize {
        self.len()
    }

    fn each(self, visit: impl FnMut(A)) {
        self.into_iter().map(Into::into).for_each(visit);
    }
}

impl<A, T: Into<A>, const N: usize> sealed::ArgList<A> for [T; N] {
    fn count(&self) -> usize {
        N
    }

    fn each(self, visit: impl FnMut(A)) {
        self.into_iter().map(Into::into).for_each(visit);
    }
}

impl<A> sealed::ArgList<A> for () {
    fn count(&self) -> usize {
        0
    }

    fn each(self, _: impl FnMut(A)) {}
}

macro_rules! tuples {
    () => {};
    ($first:ident $($rest:ident)*) => {
        #[allow(non_snake_case, reason = "one body serves every arity")]
        impl<Any, $first: Into<Any>, $($rest: Into<Any>),*> sealed::ArgList<Any> for ($first, $($rest),*) {
            fn count(&self) -> usize {
                [stringify!($first), $(stringify!($rest)),*].len()
            }

            fn each(self, mut visit: impl FnMut(Any)) {
                let ($first, $($rest),*) = self;
                visit($first.into());
                $(visit($rest.into());)*
            }
        }
        tuples!($($rest)*);
    };
}

tuples!(A B C D E F G H I J K L M N O P);
