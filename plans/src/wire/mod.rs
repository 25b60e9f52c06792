//! A plan's body as each format stores it. The live types can change freely, since no file is made of them.
//!
//! postcard writes fields and variants in the order of their declaration, without names. So in a released format a name
//! may follow the live type's, and nothing else may change. Conversions name every field: a new one in a live type breaks
//! the build until each format either stores it or says, after a `+`, what its plans get.

pub(crate) mod v1;
pub(crate) mod v2;

use crate::{BufferId, Hash};
use std::ops::Range;

mod live {
    pub use crate::abi::Abi;
    pub use crate::op::*;
    pub use crate::*;
}

pub(crate) trait Convert<To> {
    fn convert(self) -> To;
}

macro_rules! unchanged {
    ($($type:ty),*) => { $(impl Convert<$type> for $type { fn convert(self) -> Self { self } })* };
}

unchanged!(bool, u32, u64, f32, f64, String, Hash, [u32; 4], (u32, u32), Range<u32>);

impl Convert<BufferId> for u32 {
    fn convert(self) -> BufferId {
        BufferId(self)
    }
}

impl Convert<u32> for BufferId {
    fn convert(self) -> u32 {
        self.0
    }
}

impl<A: Convert<B>, B> Convert<Option<B>> for Option<A> {
    fn convert(self) -> Option<B> {
        self.map(A::convert)
    }
}

impl<A: Convert<B>, B> Convert<Vec<B>> for Vec<A> {
    fn convert(self) -> Vec<B> {
        self.into_iter().map(A::convert).collect()
    }
}

impl<A: Convert<B>, B> Convert<[B; 3]> for [A; 3] {
    fn convert(self) -> [B; 3] {
        self.map(A::convert)
    }
}

/// Declares stored structs, each with its upgrade to the live type of the same name. `written` adds the way back.
macro_rules! structs {
    (read; $($name:ident { $($field:ident: $type:ty),* } $(+ { $($absent:ident: $value:expr),* })?)*) => { $(
        #[derive(serde::Serialize, serde::Deserialize)]
        pub(crate) struct $name { $($field: $type),* }

        impl Convert<live::$name> for $name {
            fn convert(self) -> live::$name {
                let Self { $($field),* } = self;
                live::$name { $($($absent: $value,)*)? $($field: $field.convert()),* }
            }
        }
    )* };
    (written; $($name:ident { $($field:ident: $type:ty),* } $(+ { $($absent:ident: $value:expr),* })?)*) => { $(
        structs!(read; $name { $($field: $type),* } $(+ { $($absent: $value),* })?);

        impl Convert<$name> for live::$name {
            fn convert(self) -> $name {
                let Self { $($($absent: _,)*)? $($field),* } = self;
                $name { $($field: $field.convert()),* }
            }
        }
    )* };
}

/// The same for enums.
macro_rules! enums {
    (read; $($name:ident { $($variant:ident $(($inner:ident))? $({ $($field:ident: $type:ty),* })?),* })*) => { $(
        #[allow(non_camel_case_types, clippy::large_enum_variant, clippy::upper_case_acronyms)]
        #[derive(serde::Serialize, serde::Deserialize)]
        pub(crate) enum $name { $($variant $(($inner))? $({ $($field: $type),* })?),* }

        enums!(convert $name => live::$name; $($variant $(($inner))? $({ $($field),* })?),*);
    )* };
    (written; $($name:ident { $($variant:ident $(($inner:ident))? $({ $($field:ident: $type:ty),* })?),* })*) => { $(
        enums!(read; $name { $($variant $(($inner))? $({ $($field: $type),* })?),* });
        enums!(convert live::$name => $name; $($variant $(($inner))? $({ $($field),* })?),*);
    )* };
    (convert $from:ty => $to:ty; $($variant:ident $(($inner:ident))? $({ $($field:ident),* })?),*) => {
        impl Convert<$to> for $from {
            #[allow(non_snake_case, reason = "a variant's content is bound to the name of its type")]
            fn convert(self) -> $to {
                type To = $to;
                match self {
                    $(Self::$variant $(($inner))? $({ $($field),* })? => {
                        To::$variant $(($inner.convert()))? $({ $($field: $field.convert()),* })?
                    })*
                }
            }
        }
    };
}

use {enums, structs};
