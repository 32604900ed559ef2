//! Tables of function pointers, any of which may be absent.

/// A loaded library does not have a function, usually because it is too old.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("the installed library has no `{name}`; a newer version provides it")]
pub struct MissingSymbol {
    pub(crate) name: &'static str,
}

impl MissingSymbol {
    /// The function's name.
    pub fn name(&self) -> &'static str {
        self.name
    }
}

/// Declares `Api` from lines of `name @ version: type;`. Only the driver has versions.
macro_rules! functions {
    ($($name:ident @ $version:literal: $type:ty;)*) => {
        /// The functions of the loaded library. Each accessor returns the function of its name.
        #[derive(Debug)]
        pub struct Api {
            path: std::path::PathBuf,
            $($name: Option<$type>,)*
        }

        impl Api {
            /// # Safety
            /// `find` returns null, or the function of that name and version, valid for ever.
            pub(crate) unsafe fn resolve(
                path: &std::path::Path,
                find: &dyn Fn(&str, i32) -> *mut core::ffi::c_void,
            ) -> Self {
                Self {
                    path: path.to_owned(),
                    // SAFETY: the pointer is null or has this type, by the caller's promise.
                    $($name: unsafe {
                        core::mem::transmute::<*mut core::ffi::c_void, Option<$type>>(
                            find(stringify!($name), $version),
                        )
                    },)*
                }
            }

            /// The name or path by which the library was opened.
            pub fn path(&self) -> &std::path::Path {
                &self.path
            }

            $(
                #[doc = concat!("`", stringify!($name), "`, if the library has it.")]
                #[inline]
                pub fn $name(&self) -> Result<$type, crate::MissingSymbol> {
                    self.$name.ok_or(crate::MissingSymbol { name: stringify!($name) })
                }
            )*
        }
    };
}
pub(crate) use functions;
