# Articles with options, in publication "p" and for subscription "s".
package Replicate::Article;

use strict;
use warnings FATAL => 'all';

use Exporter 'import';
use Replicate::Drift;
use Replicate::Test;
use Test::More;

our @EXPORT = qw(scenario article_call add_article alter_article rows_of delivers columns_of);

# Runs CODE, which gets a fresh pair of databases with an empty publication, as a subtest.
sub scenario
{
	my ($servers, $name, $schema, $code) = @_;

	return subtest $name => sub {
		my ($pub, $sub) = database_pair(@$servers, $name, $schema);

		$pub->call('create_publication', 'p', '{}');
		eval { $code->($pub, $sub); 1 } or fail('runs to its end') or diag($@);
		$pub->sql('DROP EXTENSION replicate CASCADE');
	};
}

sub article_call
{
	my ($function, $object, %options) = @_;

	return
	  "SELECT replicate.$function('p', \$v\$$object\$v\$"
	  . join('', map { ", $_ => \$v\$$options{$_}\$v\$" } sort keys %options) . ');';
}

sub add_article
{
	my ($pub, @arguments) = @_;
	return $pub->sql(article_call('add_article', @arguments));
}

sub alter_article
{
	my ($pub, @arguments) = @_;
	return $pub->sql(article_call('alter_article', @arguments));
}

# The rows of each source, which is a query or what may follow FROM. Long ones are abridged.
sub rows_of
{
	my ($db, @sources) = @_;

	return $db->sql(
		join "\n",
		"SET TimeZone = UTC; SET DateStyle = ISO; SET client_encoding = UTF8;",
		map {
				"SELECT string_agg(line, ' ' ORDER BY line COLLATE \"C\") FROM ("
			  . (/^SELECT/ ? $_ : "SELECT * FROM $_")
			  . ") r, LATERAL (SELECT CASE WHEN length(r::text) < 200 THEN r::text
			                               ELSE left(r::text, 30) || md5(r::text) END) l(line);"
		} @sources);
}

# delivers(PUB, SUB, NAME, THERE => HERE, ...): tests that each source on the subscriber comes to
# have the rows of one on the publisher, that no repair had to help, and that validation agrees.
sub delivers
{
	my ($pub, $sub, $test_name, %sources) = @_;
	my @there = sort keys %sources;
	local $Test::Builder::Level = $Test::Builder::Level + 1;

	$pub->sync;
	my $repairs = $pub->sql("SELECT * FROM replicate.conflicts WHERE resolution <> 'resynced'");
	return is_deeply({ rows => rows_of($sub, @there), repairs => $repairs, drift => drift($pub) },
		{ rows => rows_of($pub, @sources{@there}), repairs => '', drift => '' }, $test_name);
}

sub columns_of
{
	my ($db, $table) = @_;

	return $db->sql(
		"SELECT string_agg(attname || ' ' || format_type(atttypid, atttypmod), ', ' ORDER BY attnum)
		   FROM pg_attribute WHERE attrelid = '$table'::regclass AND attnum > 0 AND NOT attisdropped");
}

1;
