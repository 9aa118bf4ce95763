// Each case starts its own processes, and ends this one if it fails.
#pragma once

// collectives.c
void test_processes(void);
void test_one_thread(void);
void test_one_device(void);

// streams.c
void test_queued(void);
void test_messages(void);
void test_many_sends(void);
void test_no_pinning(void);
void test_capture(void);

// arguments.c
void test_arguments(void);
void test_configured(void);

// membership.c
void test_split(void);
void test_shrink(void);
void test_nonblocking(void);
void test_leaving(void);
void test_resources(void);

// failures.c
void test_killed(void);
void test_abort(void);
void test_mismatch(void);
void test_stuck_driver(void);

// settings.c
void test_fixed_address(void);
void test_secret(void);
void test_settings(void);
