//! Draws a program from a seed, and runs it beside plain vectors.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use cudalane::{Buffer, Device, Event, Graph, Pinned, PinnedOptions, Stream, View, ViewMut};
use testkit::{Outcome, Rng, ensure};

use crate::support::{Mixer, mix};

const STEPS: usize = 40;

pub struct Machine {
    devices: Vec<(Device, Mixer)>,
    forgets: bool,
}

enum Memory {
    Device(Buffer<u32>),
    Pinned(Pinned<u32>),
}

/// Live memory, and the index of its model. A model outlives its memory, as a graph's use does.
struct Held {
    memory: Memory,
    model: usize,
}

struct Program<'a> {
    machine: &'a Machine,
    rng: Rng,
    streams: Vec<Stream>,
    held: Vec<Held>,
    models: Vec<Vec<u32>>,
    events: Vec<Event>,
    /// Each mixes one model into another.
    graphs: Vec<(Graph, Device, [usize; 2])>,
    /// How many callbacks have run, and how many were queued.
    callbacks: Arc<AtomicUsize>,
    queued: usize,
}

impl Held {
    fn view(&self) -> View<'_, u32> {
        match &self.memory {
            Memory::Device(buffer) => buffer.view(),
            Memory::Pinned(pinned) => pinned.view(),
        }
    }

    fn view_mut(&mut self) -> ViewMut<'_, u32> {
        match &mut self.memory {
            Memory::Device(buffer) => buffer.view_mut(),
            Memory::Pinned(pinned) => pinned.view_mut(),
        }
    }

    fn check(&self, stream: &Stream, models: &[Vec<u32>]) -> Outcome {
        let found = match &self.memory {
            Memory::Device(buffer) => stream.download(buffer)?,
            Memory::Pinned(pinned) => pinned.to_vec()?,
        };
        ensure!(found == models[self.model], "{found:?} is not {:?}", models[self.model]);
        Ok(())
    }
}

impl Machine {
    pub fn new(devices: &[Device]) -> cudalane::Result<Self> {
        if devices.len() > 1 {
            devices[0].link_peers()?;
        }
        let devices = devices.iter().map(|device| Ok((device.clone(), Mixer::new(device)?)));
        Ok(Self { devices: devices.collect::<cudalane::Result<_>>()?, forgets: false })
    }

    pub fn forgetting(self, forgets: bool) -> Self {
        Self { forgets, ..self }
    }

    fn mixer(&self, stream: &Stream) -> &Mixer {
        &self.devices.iter().find(|(device, _)| device == stream.device()).unwrap().1
    }

    pub fn run(&self, seed: u64) -> Outcome {
        let streams = self.devices.iter().cycle().take(3).map(|(device, _)| device.stream());
        let mut program = Program {
            machine: self,
            rng: Rng::with_seed(seed),
            streams: streams.collect::<Result<_, _>>()?,
            held: Vec::new(),
            models: Vec::new(),
            events: Vec::new(),
            graphs: Vec::new(),
            callbacks: Arc::default(),
            queued: 0,
        };
        (0..STEPS).try_for_each(|_| program.step())?;
        program
            .held
            .iter()
            .try_for_each(|held| held.check(&program.streams[0], &program.models))?;
        let (callbacks, queued) = (program.callbacks.clone(), program.queued);
        drop(program);
        self.devices.iter().try_for_each(|(device, _)| device.synchronize())?;
        ensure!(callbacks.load(Ordering::Relaxed) == queued, "a callback did not run");
        Ok(())
    }
}

impl Program<'_> {
    fn stream(&mut self) -> Stream {
        self.streams[self.rng.usize(..self.streams.len())].clone()
    }

    fn take(&mut self) -> Held {
        self.held.swap_remove(self.rng.usize(..self.held.len()))
    }

    fn hold(&mut self, memory: Memory, values: Vec<u32>) {
        self.held.push(Held { memory, model: self.models.len() });
        self.models.push(values);
    }

    fn discard<T>(&mut self, value: T) {
        if self.machine.forgets && self.rng.u8(..16) == 0 {
            std::mem::forget(value);
        }
    }

    fn mix_models(&mut self, [from, to]: [usize; 2]) {
        mix(&self.models[from].clone(), &mut self.models[to]);
    }

    fn step(&mut self) -> Outcome {
        let stream = self.stream();
        match self.rng.u8(..20) {
            _ if self.held.len() < 2 => self.allocate(&stream),
            0 | 1 => self.allocate(&stream),
            2..=9 => self.combine(&stream),
            10..=13 => self.change_one(&stream),
            14 | 15 => self.replay(&stream),
            16 => self.fan_out(),
            _ => self.order(stream),
        }
    }

    fn allocate(&mut self, stream: &Stream) -> Outcome {
        let values: Vec<u32> = (0..self.rng.usize(..12)).map(|_| self.rng.u32(..)).collect();
        let options = PinnedOptions::new().mapped(true).portable(true);
        let memory = match self.rng.u8(..6) {
            0 => {
                let mut pinned = stream.device().pinned_with(values.len(), options)?;
                pinned.write()?.copy_from_slice(&values);
                Memory::Pinned(pinned)
            }
            _ => Memory::Device(stream.upload(&values)?),
        };
        self.hold(memory, values);
        Ok(())
    }

    /// A launch, a copy between ranges, or a capture.
    fn combine(&mut self, stream: &Stream) -> Outcome {
        let (from, mut to) = (self.take(), self.take());
        let (models, mixer) = ([from.model, to.model], self.machine.mixer(stream));
        match self.rng.u8(..7) {
            0..=3 => {
                mixer.run(stream, from.view(), to.view_mut(), self.rng.u32(..4).pow(4))?;
                self.mix_models(models);
            }
            4 | 5 => {
                let len = self.rng.usize(..=from.view().len().min(to.view().len()));
                let [a, b] = [&from, &to].map(|held| self.rng.usize(..=held.view().len() - len));
                stream
                    .copy(from.view().slice(a..a + len)?, to.view_mut().into_slice(b..b + len)?)?;
                let values = self.models[from.model][a..a + len].to_vec();
                self.models[to.model][b..b + len].copy_from_slice(&values);
            }
            _ => {
                let graph = stream
                    .device()
                    .capture(|stream| mixer.run(stream, from.view(), to.view_mut(), 0))?;
                self.graphs.push((graph, stream.device().clone(), models));
            }
        }
        self.held.extend([from, to]);
        Ok(())
    }

    /// A fill, a check, a split, or one of the ways to let go.
    fn change_one(&mut self, stream: &Stream) -> Outcome {
        let (mut held, value) = (self.take(), self.rng.u32(..));
        let mid = self.rng.usize(..=held.view().len());
        match (self.rng.u8(..8), &mut held.memory) {
            (0, Memory::Pinned(pinned)) => {
                pinned.write()?.fill(value);
                self.models[held.model].fill(value);
            }
            (0 | 1, _) => {
                stream.fill(held.view_mut().into_slice(mid..)?, value)?;
                self.models[held.model][mid..].fill(value);
            }
            (2, _) => held.check(stream, &self.models)?,
            (3 | 4, Memory::Device(_)) => {
                let Memory::Device(buffer) = held.memory else { unreachable!() };
                match buffer.split(mid) {
                    Ok((left, right)) => {
                        let values = self.models[held.model].clone();
                        self.hold(Memory::Device(left), values[..mid].to_vec());
                        self.hold(Memory::Device(right), values[mid..].to_vec());
                        return Ok(());
                    }
                    // A graph retains it.
                    Err(rejected) => held.memory = Memory::Device(rejected.into_inner()),
                }
            }
            (5, _) => {
                let (count, graph) = (self.callbacks.clone(), self.graphs.pop());
                self.queued += 1;
                return Ok(stream.callback(move || {
                    drop((held, graph));
                    count.fetch_add(1, Ordering::Relaxed);
                })?);
            }
            _ => {
                self.discard(held);
                return Ok(());
            }
        }
        self.held.push(held);
        Ok(())
    }

    fn replay(&mut self, stream: &Stream) -> Outcome {
        let Some(index) = self.graphs.iter().position(|graph| graph.1 == *stream.device()) else {
            return Ok(());
        };
        let graph = self.graphs.remove(index);
        stream.replay(&graph.0)?;
        self.mix_models(graph.2);
        if self.rng.u8(..4) == 0 {
            self.discard(graph)
        } else {
            self.graphs.push(graph)
        }
        Ok(())
    }

    /// Threads read one source at once, each into its own target.
    fn fan_out(&mut self) -> Outcome {
        let source = self.take();
        let count = self.held.len().min(3);
        let mut jobs: Vec<_> = (0..count).map(|_| (self.stream(), self.take())).collect();
        std::thread::scope(|scope| {
            let (machine, source) = (self.machine, source.view());
            let run = move |(stream, target): &mut (Stream, Held)| {
                machine.mixer(stream).run(stream, source, target.view_mut(), 20)
            };
            let threads: Vec<_> =
                jobs.iter_mut().map(|job| scope.spawn(move || run(job))).collect();
            threads.into_iter().try_for_each(|thread| thread.join().unwrap())
        })?;
        for (_, target) in jobs {
            self.mix_models([source.model, target.model]);
            self.held.push(target);
        }
        self.held.push(source);
        Ok(())
    }

    /// Events, waits, and streams that come and go.
    fn order(&mut self, stream: Stream) -> Outcome {
        let event = self.rng.choice(&self.events).cloned();
        match (self.rng.u8(..8), event) {
            (0 | 1, Some(event)) => stream.wait(&event)?,
            (2, Some(event)) => event.is_complete().map(drop)?,
            (3, _) => stream.synchronize()?,
            (4 | 5, _) => {
                let index = self.rng.usize(..self.streams.len());
                let device = self.streams[index].device();
                let next =
                    if self.rng.u8(..4) == 0 { device.default_stream() } else { device.stream() };
                let old = std::mem::replace(&mut self.streams[index], next?);
                self.discard(old);
            }
            _ => self.events.push(stream.record()?),
        }
        Ok(())
    }
}
