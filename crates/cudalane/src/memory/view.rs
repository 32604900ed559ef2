//! Borrowed ranges of memory.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use bytemuck::Pod;

use super::{Allocation, Place};
use crate::error::{ensure, error};
use crate::{Buffer, Device, Pinned, Result};

/// A range of a [`Buffer`] or of [`Pinned`] memory, borrowed for reading.
///
/// Views are ordered with their whole allocation. To use two parts independently on different
/// streams, [`split`](Buffer::split) the buffer.
#[derive(Clone, Copy)]
pub struct View<'a, T: Pod> {
    pub(crate) allocation: &'a Arc<Allocation>,
    /// In bytes.
    offset: usize,
    len: usize,
    element: PhantomData<fn() -> T>,
}

/// A range of a [`Buffer`] or of [`Pinned`] memory, borrowed for writing.
pub struct ViewMut<'a, T: Pod>(pub(crate) View<'a, T>);

/// The methods that every kind of memory has. The type has a `whole` method.
macro_rules! range_methods {
    () => {
        /// The number of elements.
        #[inline]
        pub fn len(&self) -> usize {
            self.whole().len_field()
        }

        /// Whether there are no elements.
        #[inline]
        pub fn is_empty(&self) -> bool {
            self.len() == 0
        }

        /// The device that this memory belongs to.
        #[inline]
        pub fn device(&self) -> &$crate::Device {
            &self.whole().allocation.device
        }

        /// The first element's address, as a kernel sees it. Allocations are aligned to 256 bytes.
        ///
        /// Using it is not ordered; [`Stream::enqueue`](crate::Stream::enqueue) lends it safely.
        #[inline]
        pub fn address(&self) -> u64 {
            self.whole().device_address()
        }
    };
}

/// The methods that borrow from a type that can write.
macro_rules! borrow_methods {
    () => {
        /// Borrows all of it for reading.
        #[inline]
        pub fn view(&self) -> $crate::View<'_, T> {
            self.whole()
        }

        /// Borrows all of it for writing.
        #[inline]
        pub fn view_mut(&mut self) -> $crate::ViewMut<'_, T> {
            $crate::ViewMut(self.whole())
        }

        /// Borrows `range` for reading.
        pub fn slice(
            &self,
            range: impl std::ops::RangeBounds<usize>,
        ) -> $crate::Result<$crate::View<'_, T>> {
            self.whole().slice(range)
        }

        /// Borrows `range` for writing.
        pub fn slice_mut(
            &mut self,
            range: impl std::ops::RangeBounds<usize>,
        ) -> $crate::Result<$crate::ViewMut<'_, T>> {
            self.whole().slice(range).map($crate::ViewMut)
        }
    };
}
pub(super) use {borrow_methods, range_methods};

impl<'a, T: Pod> View<'a, T> {
    range_methods!();

    /// The caller knows that the allocation holds `len` elements.
    #[inline]
    pub(crate) fn new(allocation: &'a Arc<Allocation>, len: usize) -> Self {
        Self { allocation, offset: 0, len, element: PhantomData }
    }

    /// The part of this view in `range`.
    pub fn slice(self, range: impl RangeBounds<usize>) -> Result<Self> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start as u128,
            Bound::Excluded(&start) => start as u128 + 1,
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end as u128 + 1,
            Bound::Excluded(&end) => end as u128,
            Bound::Unbounded => self.len as u128,
        };
        let len = self.len;
        ensure!(
            start <= end && end <= len as u128,
            InvalidInput,
            "slice",
            "the range {start}..{end} is not within {len} elements"
        );
        let offset = self.offset + start as usize * size_of::<T>();
        Ok(Self { offset, len: (end - start) as usize, ..self })
    }

    /// The same bytes as another type. Their number and their address have to suit it.
    pub fn cast<U: Pod>(self) -> Result<View<'a, U>> {
        let (bytes, size, align) = (self.bytes(), size_of::<U>(), align_of::<U>());
        let len = bytes.checked_div(size).filter(|len| len * size == bytes).ok_or_else(|| {
            error!(InvalidInput, "cast", "{bytes} bytes are not whole elements of {size} bytes")
        })?;
        let aligned = (self.device_address() | self.copy_address()).is_multiple_of(align as u64);
        ensure!(aligned, InvalidInput, "cast", "the memory is not aligned to {align} bytes");
        Ok(View { allocation: self.allocation, offset: self.offset, len, element: PhantomData })
    }

    #[inline]
    pub(crate) fn whole(&self) -> Self {
        *self
    }

    #[inline]
    pub(crate) fn len_field(self) -> usize {
        self.len
    }

    #[inline]
    pub(crate) fn bytes(self) -> usize {
        self.len * size_of::<T>()
    }

    #[inline]
    pub(crate) fn device_address(self) -> u64 {
        // A dry run's addresses can wrap.
        self.allocation.address.wrapping_add(self.offset as u64)
    }

    /// The address for copies, which for pinned memory is the host's.
    #[inline]
    pub(crate) fn copy_address(self) -> u64 {
        match self.allocation.place {
            Place::Device => self.device_address(),
            Place::Host { address, .. } => address.wrapping_add(self.offset as u64),
        }
    }

    pub(crate) fn describe(self, name: &str, f: &mut fmt::Formatter) -> fmt::Result {
        let device: &Device = &self.allocation.device;
        write!(f, "{name}<{}>({} on {device})", std::any::type_name::<T>(), self.len)
    }
}

impl<'a, T: Pod> ViewMut<'a, T> {
    range_methods!();
    borrow_methods!();

    /// The part of this view in `range`, for as long as this one could last.
    pub fn into_slice(self, range: impl RangeBounds<usize>) -> Result<Self> {
        self.0.slice(range).map(Self)
    }

    /// The elements before `mid`, and the rest.
    pub fn split_at(self, mid: usize) -> Result<(Self, Self)> {
        Ok((Self(self.0.slice(..mid)?), Self(self.0.slice(mid..)?)))
    }

    /// The same bytes as another type. Their number and their address have to suit it.
    pub fn cast<U: Pod>(self) -> Result<ViewMut<'a, U>> {
        self.0.cast().map(ViewMut)
    }

    #[inline]
    pub(crate) fn whole(&self) -> View<'_, T> {
        self.0
    }
}

macro_rules! conversions {
    ($($owner:ty),*) => {$(
        impl<'a, T: Pod> From<&'a $owner> for View<'a, T> {
            #[inline]
            fn from(memory: &'a $owner) -> Self {
                memory.whole()
            }
        }

        impl<'a, T: Pod> From<&'a mut $owner> for ViewMut<'a, T> {
            #[inline]
            fn from(memory: &'a mut $owner) -> Self {
                memory.view_mut()
            }
        }
    )*};
}
conversions!(Buffer<T>, Pinned<T>, ViewMut<'_, T>);

impl<'a, T: Pod> From<&View<'a, T>> for View<'a, T> {
    fn from(view: &View<'a, T>) -> Self {
        *view
    }
}

impl<'a, T: Pod> From<ViewMut<'a, T>> for View<'a, T> {
    fn from(view: ViewMut<'a, T>) -> Self {
        view.0
    }
}

impl<T: Pod> fmt::Debug for View<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.describe("View", f)
    }
}

impl<T: Pod> fmt::Debug for ViewMut<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.describe("ViewMut", f)
    }
}
