//! The Poseidon2 permutation over BabyBear and KoalaBear, as Plonky3 0.8 defines it.
//!
//! States are in Montgomery form, x·2^32 mod p, which is how Plonky3 stores its elements. Each word
//! must be below p. One that is not gives a meaningless result, which may differ between devices.

pub(crate) mod cpu;
pub(crate) mod kernels;
pub(crate) mod parameters;

use std::fmt;
use std::sync::Arc;

use cudalane::{DeviceKind, Error, ErrorKind, Result, Stream, View, ViewMut};
pub(crate) use kernels::units;

use self::cpu::Rounds;
use self::kernels::Schedule;
use self::parameters::{Instance, MOST_HALF_FULL_ROUNDS, MOST_PARTIAL_ROUNDS};
use crate::dry_run;
use crate::field::Field;

/// So that a witness is likely to exist in a field of 31 bits.
const MOST_GRINDING_BITS: u32 = 30;

/// A Poseidon2 permutation of 16 or 24 elements.
///
/// It holds nothing on a device, so any stream can run it, and it is cheap to clone.
///
/// ```
/// use cudalane::Device;
/// use cudalane_ops::field::Field;
/// use cudalane_ops::poseidon2::Poseidon2;
///
/// let stream = Device::auto()?.stream()?;
/// let poseidon2 = Poseidon2::new(&Field::koala_bear(), 16)?;
/// let mut states = stream.zeros(1000 * 16)?;
/// poseidon2.permute(&stream, &mut states)?;
///
/// let mut one = [0; 16];
/// poseidon2.permute_on_host(&mut one)?;
/// assert_eq!(stream.download(states.slice(..16)?)?, one);
/// # Ok::<(), cudalane::Error>(())
/// ```
#[derive(Clone)]
#[must_use = "nothing happens until a permutation is run"]
pub struct Poseidon2 {
    field: Field<u32>,
    pub(crate) rounds: Arc<Rounds>,
    pub(crate) schedule: Arc<Schedule>,
}

impl Poseidon2 {
    /// The permutation with Plonky3's default constants, as from `default_koalabear_poseidon2_16`.
    ///
    /// # Errors
    /// If the field is neither BabyBear nor KoalaBear, or `width` is not 16 or 24.
    pub fn new(field: &Field<u32>, width: usize) -> Result<Self> {
        let instance = Instance::find(field, width)?;
        let constants: Vec<u32> = instance.default_constants().collect();
        let (initial, rest) = constants.split_at(MOST_HALF_FULL_ROUNDS * width);
        let (partial, terminal) = rest.split_at(instance.default_partial_rounds);
        Ok(Self::unchecked(field, instance, [initial, partial, terminal]))
    }

    /// This field and width with other rounds. The constants are plain integers.
    ///
    /// `initial` and `terminal` hold a whole state for each full round, and `partial` one constant
    /// for each partial round. Their lengths set the numbers of rounds. Nothing checks that those
    /// are secure.
    ///
    /// # Errors
    /// Unless `initial` and `terminal` have the same number of rounds, from 1 to 4, `partial` has at
    /// most 96, and every constant is below p.
    pub fn with_round_constants(
        &self,
        initial: &[u32],
        partial: &[u32],
        terminal: &[u32],
    ) -> Result<Self> {
        let (width, lens) = (self.width(), [initial.len(), terminal.len()]);
        if !(1..=MOST_HALF_FULL_ROUNDS).any(|rounds| lens == [rounds * width; 2]) {
            return Err(invalid(format!(
                "{} initial and {} terminal constants are not the same 1 to \
                 {MOST_HALF_FULL_ROUNDS} full rounds of {width}",
                lens[0], lens[1]
            )));
        }
        if partial.len() > MOST_PARTIAL_ROUNDS {
            return Err(invalid(format!(
                "{} partial rounds are past the limit of {MOST_PARTIAL_ROUNDS}",
                partial.len()
            )));
        }
        let constants = [initial, partial, terminal];
        for &constant in constants.into_iter().flatten() {
            self.field.check_element("round constant", constant).map_err(invalid)?;
        }
        Ok(Self::unchecked(&self.field, self.instance(), constants))
    }

    fn unchecked(field: &Field<u32>, instance: &'static Instance, plain: [&[u32]; 3]) -> Self {
        let modulus = field.modulus;
        let [initial, partial, terminal] =
            plain.map(|constants| constants.iter().map(|&x| modulus.encode(x)).collect());
        let diagonal = instance.diagonal().map(|x| modulus.encode(x.value(field))).collect();
        let rounds = Rounds { instance, modulus, diagonal, full: [initial, terminal], partial };
        let schedule = Arc::new(Schedule::new(field, &rounds));
        Self { field: *field, rounds: Arc::new(rounds), schedule }
    }

    /// The field of its elements.
    pub fn field(&self) -> &Field<u32> {
        &self.field
    }

    /// The number of elements in a state.
    pub fn width(&self) -> usize {
        self.instance().width
    }

    pub(crate) fn instance(&self) -> &'static Instance {
        self.rounds.instance
    }

    /// Permutes each state in place. The states follow each other.
    ///
    /// # Errors
    /// If the length is not a multiple of the width.
    pub fn permute<'a>(&self, stream: &Stream, states: impl Into<ViewMut<'a, u32>>) -> Result<()> {
        let states = states.into();
        self.check_states(states.len())?;
        if !runs_on_host(stream, states.len()) {
            return kernels::permute(stream, self, states);
        }
        let rounds = self.rounds.clone();
        stream.compute("poseidon2", states, move |states| {
            rounds.permute_all(states);
            Ok(())
        })
    }

    /// [`permute`](Self::permute) for host memory, on the calling thread.
    pub fn permute_on_host(&self, states: &mut [u32]) -> Result<()> {
        self.check_states(states.len())?;
        states.chunks_mut(self.width()).for_each(|state| self.rounds.permute_few::<1>(state));
        Ok(())
    }

    /// Searches for a proof of work.
    ///
    /// A number w below p passes if, with w as element `input` of `state`, the plain value of element
    /// `output` of the permuted state is a multiple of 2^`bits`. This writes the least such w to
    /// `witness`, as a plain integer, or `u32::MAX` if there is none. It takes about 2^`bits`
    /// permutations.
    ///
    /// # Errors
    /// Unless `state` is one state, `witness` is one word, both positions are within the state, and
    /// `bits` is at most 30.
    #[doc(alias = "proof of work", alias = "pow")]
    pub fn grind<'a, 'b>(
        &self,
        stream: &Stream,
        state: impl Into<View<'a, u32>>,
        input: usize,
        output: usize,
        bits: u32,
        witness: impl Into<ViewMut<'b, u32>>,
    ) -> Result<()> {
        let (state, witness, width) = (state.into(), witness.into(), self.width());
        for (name, len, needed) in [("state", state.len(), width), ("witness", witness.len(), 1)] {
            if len != needed {
                return Err(invalid(format!("the {name} has {len} words, not {needed}")));
            }
        }
        if let Some(position) = [input, output].into_iter().find(|&position| position >= width) {
            return Err(invalid(format!("a state of {width} has no element {position}")));
        }
        if bits > MOST_GRINDING_BITS {
            return Err(invalid(format!("{bits} bits are past the limit of {MOST_GRINDING_BITS}")));
        }
        let mask = (1 << bits) - 1;
        if !runs_on_host(stream, 1) {
            return kernels::grind(stream, self, state, [input, output], mask, witness);
        }
        let rounds = self.rounds.clone();
        stream.compute("poseidon2", (state, witness), move |(state, witness)| {
            witness.fill(rounds.grind(state, input, output, mask));
            Ok(())
        })
    }

    fn check_states(&self, len: usize) -> Result<()> {
        match (len % self.width(), self.width()) {
            (0, _) => Ok(()),
            (_, width) => Err(invalid(format!("{len} words are not whole states of {width}"))),
        }
    }
}

impl PartialEq for Poseidon2 {
    fn eq(&self, other: &Self) -> bool {
        self.rounds == other.rounds
    }
}

impl Eq for Poseidon2 {}

impl fmt::Debug for Poseidon2 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Poseidon2")
            .field("field", &self.instance().field_name)
            .field("width", &self.width())
            .field("full_rounds", &(2 * self.rounds.full[0].len() / self.width()))
            .field("partial_rounds", &self.rounds.partial.len())
            .finish_non_exhaustive()
    }
}

/// Whether a call that writes `words` takes the CPU's branch.
pub(crate) fn runs_on_host(stream: &Stream, words: usize) -> bool {
    stream.device().kind() == DeviceKind::Cpu || dry_run::is_hopeless::<u32>(stream, words)
}

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidInput, "poseidon2", message)
}
