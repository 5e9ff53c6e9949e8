"""The tests that a system cannot run, each with the reason."""

import ctypes
import sys

from mpsampler.ipc.system import host

WINDOWS = sys.platform == "win32"
WINE = WINDOWS and hasattr(ctypes.WinDLL("ntdll"), "wine_get_version")

#: How the end of a worker is named after ``os.kill(pid, SIGKILL)``.
KILLED = "exited with code 9" if WINDOWS else "was killed by SIGKILL"
CRASHED = "crashed with an access violation" if WINDOWS else "was killed by SIGSEGV"

# A test is named by its function, followed by a parameter's id in brackets if only that one is out.
ONLY_ON_LINUX = {
    "only Linux has start_method='fork' and the fork server": [
        "test_stop_is_a_clean_exit_of_the_worker_and_not_of_the_parent[fork]",
        "test_workers_fork_from_one_interpreter_which_ends_with_its_last_user",
        "test_inherited_object_reaches_a_forked_worker_only",
        "test_frozen_app_is_refused_unless_it_forks",
        "test_openmp_neither_pins_workers_nor_hangs_them_after_a_fork",
        "test_forked_worker_can_print_although_another_thread_was_printing",
        "test_descriptor_limit_is_raised_as_far_as_it_goes_and_then_named",
        "test_signal_during_a_fork_reaches_the_caller_and_leaves_no_process",
        "test_death_between_calls_restores_agent_and_envs[fork]",
        "test_workers_are_rebuilt_after_the_death_of_the_process_that_they_fork_from",
        "test_parent_that_has_used_torch[fork]",
        "test_fork_passes_on_what_cannot_be_pickled",
        "test_default_socket_timeout_does_not_end_an_idle_worker[fork]",
        "test_failed_update_is_undone_in_an_agent_that_came_through_a_fork",
        "test_fork_destroys_nothing_that_the_parents_exit_handlers_hold",
    ],
    "it needs Linux's memfd, /proc, /dev/shm or affinity": [
        "test_mappings_and_the_file_hold_the_same_bytes",
        "test_only_the_maker_holds_a_descriptor_and_nothing_outlives_the_last_view",
        "test_lack_of_room_is_named",
        "test_signal_handlers_error_is_not_taken_for_lack_of_room",
        "test_returning_to_its_cpu_binds_it_to_none",
        "test_cpu_quota",
        "test_nothing_wakes_while_all_workers_are_paused",
        "test_default_worker_count_follows_affinity",
        "test_batch_larger_than_dev_shm",
        "test_a_closed_sampler_that_is_kept_holds_no_poller",
        "test_no_file_in_dev_shm_is_mapped",
    ],
    "only Linux lets a keeper adopt a daemon whose parent has ended": [
        "test_descendants_end_even_if_they_left_the_session_and_ignore_sigterm",
    ],
}
NOT_ON_WINDOWS = {
    "Windows has no fork": [
        "test_segment_is_not_reused[forked]",
        "test_death_mid_write_is_redone[fork]",
        "test_forked_child_keeps_its_batch_and_leaves_the_workers_alone",
        "test_five_thousand_batches_under_a_low_descriptor_limit",
    ],
    "Windows has no such signal": [
        "test_death_mid_write_is_redone[term]",
        "test_end_is_named[SIGTERM]",
        "test_end_is_named[group]",
        "test_descendants_end_although_the_keeper_is_held_up_as_it_asks_them_to",
        "test_order_to_stop_is_obeyed[interrupted]",
        "test_signals_that_the_parent_blocks_reach_the_worker",
        "test_signal_handlers_error_reaches_the_caller[killpg]",
        "test_interrupt_at_any_moment_leaves_a_working_sampler",
    ],
    "Windows has no file modes": [
        "test_a_private_store_stays_private",
        "test_a_rewritten_file_keeps_its_permissions_and_is_private_meanwhile",
    ],
    "on Windows a thread dumps the stacks, and needs the GIL for that": [
        "test_stack_of_a_stuck_worker[gil]",
        "test_stall_without_a_timeout_logs_one_stack[gil]",
    ],
    "on Windows nothing can resume a worker that is told to stop": [
        "test_order_to_stop_is_obeyed[suspended]",
    ],
    "on Windows an idle worker looks for signals now and then": [
        "test_idle_workers_are_never_woken",
    ],
}
ONLY_ON_WINDOWS = {
    "elsewhere the socket itself holds the segments that are under way": [
        "test_segment_that_was_lost_with_the_keeper_ends_the_channel",
        "test_segment_of_an_unread_message_ends_with_its_worker",
    ],
}
NOT_UNDER_WINE = {
    "scripts/test-windows installs neither torch nor Jupyter": [
        "test_module_acts_on_its_own_device_and_workers_never_import_torch",
        "test_a_rejected_update_and_the_policys_own_weights_change_nothing",
        "test_a_module_that_keeps_its_last_output_acts_in_the_background",
        "test_a_model_that_a_copy_would_share_is_refused_in_the_background",
        "test_parent_that_has_used_torch",
        "test_ipython_kernel",
    ],
}
#: These import torch.
FILES_NOT_UNDER_WINE = ["ipc/test_flat_arrays.py", "ipc/test_pickling.py"]
TABLES = (
    (ONLY_ON_LINUX, not host.LINUX),
    (NOT_ON_WINDOWS, WINDOWS),
    (ONLY_ON_WINDOWS, not WINDOWS),
    (NOT_UNDER_WINE, WINE),
)


def reason_to_skip(item):
    ids = item.callspec.id.split("-") if hasattr(item, "callspec") else []
    names = {item.originalname, *(f"{item.originalname}[{part}]" for part in ids)}
    for table, applies in TABLES:
        for reason, listed in table.items():
            if applies and names.intersection(listed):
                return reason
    return None
