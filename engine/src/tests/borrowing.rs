//! The compiler refuses to let a program touch or free memory that is in flight.
//!
//! Stable Rust does not check why a test fails to compile. So each program is also compiled without
//! its one offending line.

macro_rules! refused {
    ($($name:ident: $before:literal, $offence:literal, $after:literal;)+) => {$(
        #[doc = concat!("```no_run\n", refused!(@program $before, "", $after), "\n```")]
        #[doc = concat!("```compile_fail\n", refused!(@program $before, $offence, $after), "\n```")]
        mod $name {}
    )+};
    (@program $before:literal, $offence:literal, $after:literal) => {
        concat!(
            "use spinwire::*;
            let mut core = Core::open(Config::default())?;
            let (grid, mut data) = (core.world().cartesian(&mut core, &[1], &[true])?, vec![0.0_f64; 4]);
            let mut halo = grid.halo::<f64, 1>(&mut core, [4], [1])?;",
            $before, $offence, $after,
            "Ok::<(), Error>(())"
        )
    };
}

refused! {
    reading_a_receive:
        "core.scope(|s| { s.irecv(&grid, 0, Tag(0), &mut data)?;", "let _first = data[0];", "Ok(()) })?;";
    changing_a_send:
        "core.scope(|s| { s.isend(&grid, 0, Tag(0), &data)?;", "data[0] = 1.0;", "Ok(()) })?;";
    changing_a_send_whose_handle_is_forgotten:
        "core.scope(|s| { std::mem::forget(s.isend(&grid, 0, Tag(0), &data)?);", "data.clear();", "Ok(()) })?;";
    freeing_a_receive:
        "core.scope(|s| { s.irecv(&grid, 0, Tag(0), &mut data)?;", "drop(data);", "Ok(()) })?;";
    lending_what_the_scope_outlives:
        "core.scope(|s| { let mut inner = vec![0.0; 4];", "s.irecv(&grid, 0, Tag(0), &mut inner)?;", "Ok(()) })?;";
    lending_what_is_moved_into_the_scope:
        "core.scope(move |s| { data[0] = 1.0;", "s.isend(&grid, 0, Tag(0), &data)?;", "Ok(()) })?;";
    giving_a_scope_a_vector_that_its_handle_would_own:
        "core.scope(|s| {", "s.irecv(&grid, 0, Tag(0), data)?;", "Ok(()) })?;";
    receiving_into_shared_memory:
        "core.scope(|s| {", "s.irecv(&grid, 0, Tag(0), Strided::new(&data, [4])?)?;", "Ok(()) })?;";
    writing_through_a_view_that_is_in_flight:
        "let mut view = StridedMut::new(&mut data, [2, 2])?;
        core.scope(|s| { s.irecv(&grid, 0, Tag(0), view.reborrow().part([0..2, 0..1])?)?;",
        "view[[0, 0]] = 1.0;", "Ok(()) })?;";
    reading_the_output_of_a_collective:
        "core.scope(|s| { s.start_in_place(grid.allreduce(Op::Sum), &mut data)?;", "let _first = data[0];", "Ok(()) })?;";
    changing_the_input_of_a_collective:
        "let mut sums = [0.0; 4]; core.scope(|s| { s.start(grid.allreduce(Op::Sum), &data, &mut sums)?;",
        "data[0] = 1.0;", "Ok(()) })?;";
    reading_a_claimed_receive:
        "let claim = grid.claim::<f64>(&mut core, 0, Tag(0))?; core.scope(|s| { s.irecv_claimed(claim, &mut data)?;",
        "let _first = data[0];", "Ok(()) })?;";
    changing_a_put:
        "let window = grid.alloc_window::<f64>(&mut core, 4)?; core.scope(|s| { s.put(window.at(0)?, 0, &data)?;",
        "data[0] = 1.0;", "Ok(()) })?;";
    reading_a_get:
        "let window = grid.alloc_window::<f64>(&mut core, 4)?; core.scope(|s| { s.get(window.at(0)?, 0, &mut data)?;",
        "let _first = data[0];", "Ok(()) })?;";
    reading_the_ghost_cells_of_a_halo:
        "core.scope(|s| { s.exchange(&mut halo, &mut data)?;", "let _ghost = data[0];", "Ok(()) })?;";
    dropping_a_halo_that_runs:
        "core.scope(|s| { s.exchange(&mut halo, &mut data)?;", "drop(halo);", "Ok(()) })?;";
    keeping_the_interior_beyond_its_scope:
        "core.scope(|s| { let interior = s.exchange(&mut halo, &mut data)?; Ok((", "interior,", ")) })?;";
    taking_a_buffer_back_through_another_scope:
        "core.scope(|outer| { let receive = outer.irecv(&grid, 0, Tag(0), &mut data)?; outer.core().scope(|inner| {",
        "inner.wait(receive)?;", "Ok(()) }) })?;";
}
