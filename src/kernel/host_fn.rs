//! Rust closures as twins and host tasks: checks their signatures and calls them.

use std::any::type_name;
use std::sync::Arc;

use half::{bf16, f16};

use super::rows::{Rows, RowsMut, row};
use super::value::{Plain, Value};
use crate::base::element::Element;
use crate::base::error::{BoxError, Error, ErrorKind, Result, contain};

/// A parameter type of a twin or a host task. Sealed.
///
/// | argument | parameter |
/// |---|---|
/// | `view.read()` | `&[T]`, or [`Rows<T>`] |
/// | `view.write()`, `view.update()` | `&mut [T]`, or [`RowsMut<T>`] |
/// | a number, a [`Scalar`](crate::Scalar) | the same number type |
/// | a `usize`, a [`Length`](crate::Length) | `usize`, or any integer that holds it |
/// | [`Plain<T>`] | `Plain<T>` |
pub trait Param: sealed::Param {}

/// A tuple of up to 16 [`Param`]s. Sealed.
pub trait Params<'a>: sealed::Params<'a> {}

/// What host code may return: `()`, or a `Result` whose error fails the run. Sealed.
pub trait Outcome: sealed::Outcome {}

/// A closure whose parameters are [`Param`]s, with their types written out, and which returns an
/// [`Outcome`]. Sealed.
pub trait HostFn<Signature>: sealed::HostFn<Signature> {}

impl<T: sealed::Param> Param for T {}
impl<'a, T: sealed::Params<'a>> Params<'a> for T {}
impl<T: sealed::Outcome> Outcome for T {}
impl<Signature, T: sealed::HostFn<Signature>> HostFn<Signature> for T {}

mod sealed {
    use super::{Result, Value};

    pub trait Param {
        type At<'a>;
        fn accepts(value: &Value) -> bool;
        /// # Safety
        /// `accepts(value)` holds, and memory that it names may be used as its mode says for `'a`.
        unsafe fn take<'a>(value: &Value) -> Self::At<'a>;
    }

    pub trait Params<'a>: Sized {
        fn check(values: &[Value]) -> Result<()>;
        /// # Safety
        /// As for `Param::take`, with `check` in place of `accepts`.
        unsafe fn take(values: &[Value]) -> Self;
    }

    pub trait Outcome {
        fn into_result(self) -> Result<()>;
    }

    #[diagnostic::on_unimplemented(
        note = "write out each parameter's type, as `overlane::Param` lists them"
    )]
    pub trait HostFn<Signature>: Send + Sync + 'static {
        fn check(values: &[Value]) -> Result<()>;
        /// # Safety
        /// As for `Params::take`, for the length of the call.
        unsafe fn call(&self, values: &[Value]) -> Result<()>;
    }
}

/// The arguments of an async host task.
#[derive(Debug)]
pub struct Args<'a>(&'a [Value]);

impl<'a> Args<'a> {
    /// # Safety
    /// Memory that `values` name may be used as their modes say for `'a`.
    pub(crate) unsafe fn new(values: &'a [Value]) -> Self {
        Self(values)
    }

    /// The arguments as a tuple of [`Param`]s.
    ///
    /// # Errors
    /// [`ErrorKind::Arguments`] if the number or the types of the arguments do not match `P`.
    pub fn unpack<P: Params<'a>>(self) -> Result<P> {
        P::check(self.0)?;
        // SAFETY: `P::check` passed, and the caller of `new` lent the memory for `'a`. Taking
        // `self` hands each view out once.
        Ok(unsafe { P::take(self.0) })
    }
}

type Check = fn(&[Value]) -> Result<()>;
type Call = dyn Fn(&[Value]) -> Result<()> + Send + Sync;

/// A twin or a blocking host task with its type erased.
#[derive(Clone)]
pub(crate) struct HostCode {
    pub check: Option<Check>,
    call: Arc<Call>,
}

impl HostCode {
    pub fn new<Signature, F: HostFn<Signature>>(code: F) -> Self {
        let call = move |values: &[Value]| {
            F::check(values)?;
            // SAFETY: `F::check` passed. Only `HostCode::call` runs this, and its caller lends the
            // memory.
            unsafe { code.call(values) }
        };
        Self { check: Some(F::check), call: Arc::new(call) }
    }

    /// A twin of this crate that decodes the values itself, so has no signature to check.
    pub fn unchecked(code: unsafe fn(&[Value])) -> Self {
        let call = move |values: &[Value]| {
            // SAFETY: only `HostCode::call` runs this, and its caller lends the memory.
            unsafe { code(values) };
            Ok(())
        };
        Self { check: None, call: Arc::new(call) }
    }

    /// As `unchecked`, for a closure that can fail.
    pub fn on_values(code: impl Fn(&[Value]) -> Result<()> + Send + Sync + 'static) -> Self {
        Self { check: None, call: Arc::new(code) }
    }

    /// # Safety
    /// Memory that `values` name is host memory that may be used as their modes say.
    pub unsafe fn call(&self, values: &[Value]) -> Result<()> {
        contain(|| (self.call)(values))
    }
}

impl sealed::Outcome for () {
    fn into_result(self) -> Result<()> {
        Ok(())
    }
}

impl<E: Into<BoxError>> sealed::Outcome for Result<(), E> {
    fn into_result(self) -> Result<()> {
        self.map_err(|error| Error::from_user(error.into()))
    }
}

macro_rules! memory_params {
    ($($type:ty => $at:ty, writes $writes:literal, flat $flat:literal, |$rect:ident| $make:expr;)*) => {$(
        impl<T: Element> sealed::Param for $type {
            type At<'a> = $at;

            fn accepts(value: &Value) -> bool {
                matches!(value, Value::Memory(rect, mode, element) if element.is::<T>()
                    && (mode.writes() || !$writes)
                    && (rect.is_contiguous() || !$flat))
            }

            unsafe fn take<'a>(value: &Value) -> $at {
                let &Value::Memory($rect, ..) = value else { unreachable!("it was accepted") };
                $make
            }
        }
    )*};
}

memory_params! {
    // SAFETY: the caller of `take` lends these bytes for reading.
    &[T] => &'a [T], writes false, flat true, |rect| unsafe { &*row(rect.flat(), 0) };
    // SAFETY: the caller of `take` lends these bytes, and no other argument overlaps a write.
    &mut [T] => &'a mut [T], writes true, flat true, |rect| unsafe { &mut *row(rect.flat(), 0) };
    // SAFETY: `accepts` checked the element type, and the caller of `take` lends the rows for
    // reading.
    Rows<'_, T> => Rows<'a, T>, writes false, flat false, |rect| unsafe { Rows::new(rect) };
    // SAFETY: `accepts` checked for a write, and no other argument overlaps a write.
    RowsMut<'_, T> => RowsMut<'a, T>, writes true, flat false, |rect| unsafe { RowsMut::new(rect) };
}

fn by_value<T: Element>(value: &Value, from_count: fn(u64) -> Option<T>) -> Option<T> {
    match value {
        Value::Bytes(bytes, element) if element.is::<T>() => {
            Some(bytemuck::pod_read_unaligned(bytes))
        }
        Value::Count(count) => from_count(*count),
        _ => None,
    }
}

macro_rules! value_params {
    ($from_count:expr => $($type:ty),*) => {$(
        impl sealed::Param for $type {
            type At<'a> = Self;

            fn accepts(value: &Value) -> bool {
                by_value::<Self>(value, $from_count).is_some()
            }

            unsafe fn take<'a>(value: &Value) -> Self::At<'a> {
                by_value(value, $from_count).expect("it was accepted")
            }
        }
    )*};
}

value_params!(|count| count.try_into().ok() => u8, u16, u32, usize, i8, i16, i32, i64);
value_params!(Some => u64);
value_params!(|_| None => f16, bf16, f32, f64);

impl<T: Element> sealed::Param for Plain<T> {
    type At<'a> = Self;

    fn accepts(value: &Value) -> bool {
        by_value::<T>(value, |_| None).is_some()
    }

    unsafe fn take<'a>(value: &Value) -> Self::At<'a> {
        Plain(by_value(value, |_| None).expect("it was accepted"))
    }
}

type Expected = (fn(&Value) -> bool, fn() -> &'static str);

fn check(values: &[Value], params: &[Expected]) -> Result<()> {
    let problem = if values.len() != params.len() {
        format!(
            "the Rust function takes {} arguments, and was given {}",
            params.len(),
            values.len()
        )
    } else if let Some(at) = (0..values.len()).find(|&at| !params[at].0(&values[at])) {
        format!(
            "argument {} is {:?}, but the Rust function takes {}",
            at + 1,
            values[at],
            params[at].1()
        )
    } else {
        return Ok(());
    };
    Err(ErrorKind::Arguments { problem }.into())
}

macro_rules! signatures {
    () => { signatures!(@one); };
    ($first:ident $($rest:ident)*) => { signatures!(@one $first $($rest)*); signatures!($($rest)*); };
    (@one $($P:ident)*) => {
        #[allow(non_snake_case, clippy::unused_unit, reason = "one body serves every arity")]
        impl<'a, $($P: sealed::Param<At<'a> = $P>),*> sealed::Params<'a> for ($($P,)*) {
            fn check(values: &[Value]) -> Result<()> {
                check(values, &[$(($P::accepts, type_name::<$P>)),*])
            }

            unsafe fn take(values: &[Value]) -> Self {
                let [$($P),*] = values else { unreachable!("the count was checked") };
                // SAFETY: the caller has checked each value's type, and lends its memory for `'a`.
                ($(unsafe { <$P as sealed::Param>::take($P) },)*)
            }
        }

        // The first `Fn` bound lets the compiler infer the parameter types. The second makes the
        // closure accept any lifetime, so that it cannot keep a view.
        #[allow(non_snake_case, reason = "one body serves every arity")]
        impl<Code, Out: Outcome, $($P: Param),*> sealed::HostFn<fn($($P),*) -> Out> for Code
        where
            Code: Fn($($P),*) -> Out + for<'a> Fn($($P::At<'a>),*) -> Out + Send + Sync + 'static,
        {
            fn check(values: &[Value]) -> Result<()> {
                check(values, &[$(($P::accepts, type_name::<$P>)),*])
            }

            unsafe fn call(&self, values: &[Value]) -> Result<()> {
                fn apply<Out, $($P),*>(code: &impl Fn($($P),*) -> Out, ($($P,)*): ($($P,)*)) -> Out {
                    code($($P),*)
                }
                let [$($P),*] = values else { unreachable!("the count was checked") };
                // SAFETY: the caller has checked each value's type, and lends its memory for the
                // call.
                let args = ($(unsafe { <$P as sealed::Param>::take($P) },)*);
                apply::<Out, $($P::At<'_>),*>(self, args).into_result()
            }
        }
    };
}

signatures!(A B C D E F G H I J K L M N O P);
