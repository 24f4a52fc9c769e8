# Comparing schemas, with pg_dump as the oracle.
package Replicate::Schema;

use strict;
use warnings FATAL => 'all';

use Carp;
use Exporter 'import';
use PostgreSQL::Test::Utils;
use Replicate::Test;
use Test::More;

our @EXPORT = qw(mirrors objects);

# The dump's entries, by their headings. Their order depends on the OIDs.
sub _dump
{
	my ($db, @options) = @_;
	my ($dump, $errors) =
	  run_command([ qw(pg_dump --schema-only --exclude-schema=replicate), @options, $db->dsn ]);

	croak $errors if $errors =~ /error:/;
	my (undef, %entries) = split /^-- Name: (.*)\n--\n/m,
	  $dump =~ s/^-- PostgreSQL database dump complete.*//msr;
	s/^(SET default_table.*|--|)\n//mg for values %entries;
	delete @entries{ grep { /^(EXTENSION )?replicate;/ } keys %entries };
	return \%entries;
}

# Like converges, and the schemas must be equal too. OPTIONS are those of pg_dump.
sub mirrors
{
	my ($pub, $sub, $test_name, @options) = @_;
	local $Test::Builder::Level = $Test::Builder::Level + 1;

	return converges($pub, $sub, "$test_name: rows")
	  && is_deeply(_dump($sub, @options), _dump($pub, @options), "$test_name: schema");
}

# The names of the relations, types and routines that users have created.
sub objects
{
	my ($db) = @_;

	return $db->sql(
		q{
		SELECT string_agg(name, ' ' ORDER BY name) FROM (
			SELECT oid::regclass::text, relnamespace FROM pg_class WHERE relkind NOT IN ('i', 'I')
			UNION ALL SELECT oid::regtype::text, typnamespace FROM pg_type WHERE typtype IN ('d', 'e')
			UNION ALL SELECT oid::regproc::text, pronamespace FROM pg_proc) o(name, schema)
		 WHERE schema::regnamespace::text !~ '^(pg_|information_schema$|replicate$)'});
}

1;
