# Finding and mending differences on subscription "s". ARGUMENTS are SQL, such as "dry_run => true".
package Replicate::Drift;

use strict;
use warnings FATAL => 'all';

use Exporter 'import';
use Test::More;

our @EXPORT = qw(
  drift_call drift resync_call resync make_good_call make_good is_mended row_versions in_background
);

sub _summary_call
{
	my ($function, $counts, @arguments) = @_;
	my $call = "replicate.$function(" . join(', ', "'s'", @arguments) . ')';

	return "SELECT coalesce(string_agg(concat_ws(' ', replace(table_name, 'public.', ''), $counts),
	                                   ', ' ORDER BY table_name), '')
	          FROM $call WHERE ($counts) IS DISTINCT FROM (0, 0, 0)";
}

sub drift_call
{
	my (@arguments) = @_;
	return _summary_call('validate', 'missing, extra, different', @arguments);
}

# Validates, and returns "TABLE MISSING EXTRA DIFFERENT, ..." for the tables that differ.
sub drift
{
	my ($pub, @arguments) = @_;
	return $pub->sql(drift_call(@arguments));
}

sub resync_call
{
	my (@arguments) = @_;
	return _summary_call('resync', 'inserted, deleted, updated', @arguments);
}

# Resyncs, and returns "TABLE INSERTED DELETED UPDATED, ...", which is the order of drift().
sub resync
{
	my ($pub, @arguments) = @_;
	return $pub->sql(resync_call(@arguments));
}

sub make_good_call
{
	my (@arguments) = @_;
	return _summary_call('apply_skipped', 'inserted, deleted, updated', @arguments);
}

# Calls apply_skipped, and returns the same as resync().
sub make_good
{
	my ($pub, @arguments) = @_;
	return $pub->sql(make_good_call(@arguments));
}

# Tests that the subscriber holds the publisher's rows, and that no repair in delivery had to help.
sub is_mended
{
	my ($pub, $sub, $test_name) = @_;
	local $Test::Builder::Level = $Test::Builder::Level + 1;

	my $error = $pub->error($pub->sync_call);
	return fail($test_name) || diag($error) if $error;

	my $repairs = $pub->sql("SELECT * FROM replicate.conflicts WHERE resolution = 'repaired'");
	return is_deeply({ tables => $sub->contents, repairs => $repairs },
		{ tables => $pub->contents, repairs => '' }, $test_name);
}

# row_versions(DATABASE, 'TABLE WHERE ...'): changes if one of these rows is written or locked.
sub row_versions
{
	my ($db, $rows) = @_;
	return $db->sql(
		"SELECT count(*), md5(string_agg((ctid, xmin, xmax)::text, '' ORDER BY ctid)) FROM $rows");
}

# Starts a query for one value. Returns a function that waits for the value, and the process ID.
sub in_background
{
	my ($db, $query) = @_;
	my $session = $db->session('SET client_min_messages = warning');
	my $pid = $session->query_safe('SELECT pg_backend_pid()');

	$session->query_until(qr/started/, "\\echo started\nSELECT ($query) AS value \\gset\n");
	my $finish = sub {
		my $value = $session->query_safe("SELECT :'value'");
		$session->quit;
		return $value;
	};
	return ($finish, $pid);
}

1;
